"""One network's weights, and their packed form for the route in use."""

import functools
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping

import torch

from ...kernels.conv.layer import ConvWeights
from ...kernels.conv.method import Method, PackedLayer
from ...kernels.layout.frames import round_up
from ..network.description import Description
from ..network.stage import Stage
from ..network.stills import for_stills, has_form_for_stills
from ..planner.program import Program
from ..planner.slots import ALIGNMENT
from .memory import pinned_like, plain_empty
from .programs import Programs

_Weights = list[list[ConvWeights]]
"""For each stage, its layers."""
Layers = dict[int, list[PackedLayer]]
"""By the number of their stage."""


def _each_part(change: Callable[[torch.Tensor], torch.Tensor], stages: Iterable[Iterable[ConvWeights]]) -> _Weights:
    # A loop's variable would keep one layer alive while the next is packed.
    return [list(map(lambda weights: ConvWeights(*map(change, weights)), stage)) for stage in stages]  # noqa: C417


def _layers(program: Program, stages: range, packed: _Weights) -> Layers:
    return {i: list(map(PackedLayer, program.methods[i], own)) for i, own in zip(stages, packed, strict=True)}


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
        self._resident = resident or device.type == "cpu"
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
        settings = self.device, self.dtype, self._resident, self.auto_dtype, self._siblings
        return Model(for_stills(self.description), self.weights, *settings)

    def resident_bytes(self) -> int:
        """The weights that are on the device already, and that a job either uses or can free there."""
        return self._own_bytes() + self._other_bytes()

    def will_park(self, program: Program, plan_parks: bool) -> bool:
        """Whether running `program` puts packed weights on the host that are not there yet."""
        return (plan_parks or not self._resident) and not (self._is_parked and self._packing == program.packing)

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
        stages = range(len(program.methods))
        if self._packing != program.packing:
            packed = self._in_one_block(self._packed_anew(program), program.weight_bytes)
        else:
            packed = self._in_one_block(self._packed, program.weight_bytes) if self._is_parked else self._packed
        if self._resident or self._packing != program.packing:
            self._packing, self._packed, self._is_parked = program.packing, packed, False
        if not self._resident:
            self.park()
        return _layers(program, stages, packed)

    def fetched(self, program: Program, stages: range) -> Layers:
        """Parked stages, on the device for as long as the caller keeps them."""
        self.park(program)  # Between two chunks of a stream, another job may have packed them its own way.
        return _layers(
            program,
            stages,
            self._in_one_block(self._packed[stages.start : stages.stop], program.weight_bytes_of(stages)),
        )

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

    def _in_one_block(self, stages: Iterable[Iterable[ConvWeights]], size: int) -> _Weights:
        """Apart, they would lie among the leftovers of packing, and keep the allocator from giving those back."""
        block = plain_empty((size,), torch.uint8, self.device)

        def placed(part: torch.Tensor) -> torch.Tensor:
            nonlocal block
            size = round_up(part.numel() * part.element_size(), ALIGNMENT)
            memory, block = block[:size], block[size:]
            return memory.view(part.dtype).as_strided(part.shape, part.stride()).copy_(part, non_blocking=True)

        return _each_part(placed, stages)

    def _parked(self, stages: Iterable[Iterable[ConvWeights]]) -> _Weights:
        return _each_part(lambda part: pinned_like(part).copy_(part) if part.is_cuda else part.cpu(), stages)
