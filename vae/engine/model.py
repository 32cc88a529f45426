"""A decoder's weights, and their packed form for the route in use."""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Mapping

import torch

from ...kernels.conv.layer import ConvWeights, Route
from ...kernels.layout.frames import round_up
from ..network.description import Description
from ..network.stage import Stage
from ..planner.plan import weight_bytes
from ..planner.slots import ALIGNMENT
from .memory import plain_empty

_FAINT, _SAMPLES = 1e-4, 4096

Packed = list[list[ConvWeights]]
"""For each stage, its layers."""


class Model:
    def __init__(
        self,
        description: Description,
        weights: Mapping[str, torch.Tensor],
        device: torch.device,
        dtype: torch.dtype,
        resident: bool = True,
    ) -> None:
        """`weights` stay on the host. Unless `resident`, so do the packed ones between decodes."""
        self.description, self.weights, self.device, self.dtype = description, weights, device, dtype
        self._resident = resident or device.type == "cpu"
        self._packed: dict[tuple[str, torch.dtype], Packed] = {}

    @functools.cached_property
    def faint_stages(self) -> frozenset[int]:
        """Those whose weights are so small that fp16 would lose digits of them."""

        def is_faint(stage: Stage) -> bool:
            stored = (self.weights[key] for filters in stage.layers for key in filters.stored)
            samples = (weight.flatten()[:: weight.numel() // _SAMPLES | 1] for weight in stored if weight.ndim > 1)
            return any(sample.float().abs().mean() < _FAINT for sample in samples)

        return frozenset(index for index, stage in enumerate(self.description.stages) if is_faint(stage))

    def resident_bytes(self) -> int:
        """The weights that are on the device already, or that `packed_for` would free there."""
        packed = next(iter(self._packed.values()), []) if self._resident else []
        return sum(part.numel() * part.element_size() for stage in packed for weights in stage for part in weights)

    def packed_for(self, route: Route) -> Packed:
        """The weights on the device, packed for `route`. Only the latest packing is kept."""
        key = (route.name, route.dtype)
        if (packed := self._packed.get(key)) is not None:
            return packed if self._resident else self._in_one_block(packed, route)
        self._packed = {}

        def pack(stage: Stage) -> Iterator[ConvWeights]:
            for filters, layer in stage.layers.items():
                yield route.pack(layer, stage.read_weights(filters, self.weights, self.device, route.dtype))

        packed = self._in_one_block(map(pack, self.description.stages), route)
        self._packed = {key: packed if self._resident else [list(map(self._parked, stage)) for stage in packed]}
        return packed

    def _in_one_block(self, stages: Iterable[Iterable[ConvWeights]], route: Route) -> Packed:
        """Apart, they would lie among the leftovers of packing, and keep the allocator from giving those back."""
        block = plain_empty((weight_bytes(self.description, route),), torch.uint8, self.device)

        def placed(part: torch.Tensor) -> torch.Tensor:
            nonlocal block
            size = round_up(part.numel() * part.element_size(), ALIGNMENT)
            memory, block = block[:size], block[size:]
            return memory.view(part.dtype).as_strided(part.shape, part.stride()).copy_(part, non_blocking=True)

        # A loop's variable would keep one layer alive while the next is packed.
        return [list(map(lambda weights: ConvWeights(*map(placed, weights)), stage)) for stage in stages]  # noqa: C417

    def _parked(self, weights: ConvWeights) -> ConvWeights:
        if self.device.type == "cuda":
            # Pinned memory makes the upload at the start of each decode a few milliseconds, but Windows has little.
            with contextlib.suppress(RuntimeError):
                return ConvWeights(*(torch.empty_like(x, device="cpu", pin_memory=True).copy_(x) for x in weights))
        return ConvWeights(*(x.cpu() for x in weights))
