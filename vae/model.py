"""A decoder's weights, and their packed form for the route in use."""

import contextlib
from collections.abc import Iterable, Mapping

import torch

from ..kernels.conv import ConvWeights, Route
from ..kernels.frames import round_up
from .memory import plain_empty
from .plan import weight_bytes
from .pool import ALIGNMENT
from .steps import Description

Packed = list[ConvWeights | None]
"""One entry for each stage."""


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

    def resident_bytes(self) -> int:
        """The weights that are on the device already, or that `packed_for` would free there."""
        packed = next(iter(self._packed.values()), []) if self._resident else []
        return sum(part.numel() * part.element_size() for weights in packed if weights for part in weights)

    def packed_for(self, route: Route) -> Packed:
        """The weights on the device, packed for `route`. Only the latest packing is kept."""
        key = (route.name, route.dtype)
        if (packed := self._packed.get(key)) is not None:
            return packed if self._resident else self._in_one_block(packed, route)
        self._packed = {}
        layers = (
            route.pack(stage.layer, stage.read_weights(self.weights, self.device)) if stage.layer else None
            for stage in self.description.stages
        )
        packed = self._in_one_block(layers, route)
        self._packed = {key: packed if self._resident else [self._parked(weights) for weights in packed]}
        return packed

    def _in_one_block(self, layers: Iterable[ConvWeights | None], route: Route) -> Packed:
        """Apart, they would lie among the leftovers of packing, and keep the allocator from giving those back."""
        block = plain_empty((weight_bytes(self.description, route),), torch.uint8, self.device)

        def placed(part: torch.Tensor) -> torch.Tensor:
            nonlocal block
            size = round_up(part.numel() * part.element_size(), ALIGNMENT)
            memory, block = block[:size], block[size:]
            return memory.view(part.dtype).as_strided(part.shape, part.stride()).copy_(part, non_blocking=True)

        return [weights and ConvWeights(*map(placed, weights)) for weights in layers]

    def _parked(self, weights: ConvWeights | None) -> ConvWeights | None:
        if weights is None:
            return None
        if self.device.type == "cuda":
            # Pinned memory makes the upload at the start of each decode a few milliseconds, but Windows has little.
            with contextlib.suppress(RuntimeError):
                return ConvWeights(*(torch.empty_like(x, device="cpu", pin_memory=True).copy_(x) for x in weights))
        return ConvWeights(*(x.cpu() for x in weights))
