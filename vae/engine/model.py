"""One network's weights, and their packed form for the route in use."""

import functools
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping

import torch

from ...kernels.conv.layer import ConvWeights
from ...kernels.conv.method import Method, PackedLayer
from ..network.description import Description
from ..network.stage import Stage
from ..network.stills import for_stills, has_form_for_stills
from ..planner.program import Program
from .memory import pinned_like, release_cache_beyond
from .programs import Programs
from .weight_block import ArrivingWeights, WeightBlock, each_part

_Weights = list[list[ConvWeights]]
"""For each stage, its layers."""
Layers = Callable[[int], list[PackedLayer]]
"""Gives a stage's by its number."""


def _layers(program: Program, packed: _Weights | ArrivingWeights) -> Layers:
    return lambda stage: list(map(PackedLayer, program.methods[stage], packed[stage]))


class Model:
    def __init__(
        self,
        description: Description,
        weights: Mapping[str, torch.Tensor],
        device: torch.device,
        dtype: torch.dtype,
        resident: bool = True,
        auto_dtype: torch.dtype | None = None,
        siblings: "weakref.WeakSet[Model] | None" = None,
    ) -> None:
        """`weights` stay on the host. Unless `resident`, so do the packed ones between jobs.

        The algorithm `auto` starts in `auto_dtype`, if one is given. It joins `siblings`, the models of one VAE.
        """
        self.auto_dtype = auto_dtype or dtype
        self.description, self.weights, self.device, self.dtype = description, weights, device, dtype
        self.is_resident = resident or device.type == "cpu"
        self.programs = Programs(description, weights, device)
        self._packing: Hashable = None
        self._packed: _Weights = []
        self._is_parked = False
        self._siblings = weakref.WeakSet[Model]() if siblings is None else siblings
        self._siblings.add(self)

    @functools.cached_property
    def for_stills(self) -> "Model | None":
        """One that gives the same bits for a clip of one frame, from fewer weights."""
        if not has_form_for_stills(self.description):
            return None
        settings = self.device, self.dtype, self.is_resident, self.auto_dtype, self._siblings
        return Model(for_stills(self.description), self.weights, *settings)

    def resident_bytes(self) -> int:
        """The weights that are on the device already, and that a job either uses or can free there."""
        return self._own_bytes() + self._other_bytes()

    def will_park(self, program: Program, plan_parks: bool) -> bool:
        """Whether running `program` puts packed weights on the host that are not there yet."""
        return (plan_parks or not self.is_resident) and not (self._is_parked and self._packing == program.packing)

    def make_way(self, spare: float) -> float:
        """Park its siblings' weights unless they fit in `spare` bytes. Returns how many are left."""
        if self._other_bytes() > max(0, spare):
            for other in self._others():
                other.park()
        return spare - self._other_bytes()

    def _others(self) -> list["Model"]:
        return [model for model in self._siblings if model is not self and self.device.type != "cpu"]

    def _other_bytes(self) -> int:
        return sum(other._own_bytes() for other in self._others())

    def _own_bytes(self) -> int:
        packed = [] if self._is_parked else self._packed
        return sum(part.numel() * part.element_size() for stage in packed for weights in stage for part in weights)

    def packed_for(self, program: Program) -> Layers:
        """All on the device. Only the latest packing is kept."""
        if not self.is_resident:
            return self.fetched(program, range(len(program.methods)))
        if self._packing != program.packing or self._is_parked:
            stages = self._packed if self._packing == program.packing else self._packed_anew(program)
            # In a larger block from torch's cache, such as the last packing's, they would hold all of it for good.
            release_cache_beyond(0, self.device)
            packed = WeightBlock(program.weight_bytes, self.device).filled_with(stages)
            self._packing, self._packed, self._is_parked = program.packing, packed, False
        return _layers(program, self._packed)

    def fetched(self, program: Program, stages: range) -> Layers:
        """Parked stages, on the device for as long as the caller keeps them."""
        self.park(program)  # Between two chunks of a stream, another job may have packed them its own way.
        return _layers(program, ArrivingWeights(self._packed, program.weight_bytes_of(stages), self.device))

    def park(self, program: Program | None = None) -> None:
        """Keep the packed weights on the host. With a `program`, they are that one's afterwards."""
        if program and self._packing != program.packing:
            self._packing, self._packed = program.packing, self._parked(self._packed_anew(program))
        elif not self._is_parked:
            self._packed = self._parked(self._packed)
        self._is_parked = True

    def _packed_anew(self, program: Program) -> Iterable[Iterable[ConvWeights]]:
        """Each layer is packed as it is asked for."""
        self._packing, self._packed = None, []

        def pack(stage: Stage, methods: Iterable[Method]) -> Iterator[ConvWeights]:
            for filters, method in zip(stage.layers, methods, strict=True):
                dtype = method.arithmetic.operand_dtype(program.route.dtype)
                yield method.pack(stage.read_weights(filters, self.weights, self.device, dtype)).weights

        return map(pack, self.description.stages, program.methods)

    def _parked(self, stages: Iterable[Iterable[ConvWeights]]) -> _Weights:
        def on_host(part: torch.Tensor) -> torch.Tensor:
            return pinned_like(part).copy_(part) if part.is_cuda else part.cpu()

        return [each_part(on_host, own) for own in stages]
