"""A decoder's weights, and their packed form for the route in use."""

from collections.abc import Mapping

import torch

from ..kernels.conv import ConvWeights, Route
from ..kernels.frames import bytes_of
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

    def weight_bytes(self, dtype: torch.dtype) -> int:
        return sum(weight.numel() for weight in self.weights.values()) * bytes_of(dtype)

    def packed_for(self, route: Route) -> Packed:
        """The weights on the device, packed for `route`. Only the latest packing is kept."""
        key = (route.name, route.dtype)
        packed = self._packed.get(key)
        if packed is None:
            self._packed = {}
            packed = [
                route.pack(stage.layer, stage.read_weights(self.weights, self.device)) if stage.layer else None
                for stage in self.description.stages
            ]
            self._packed = {key: packed if self._resident else [self._parked(weights) for weights in packed]}
        return [weights and ConvWeights(*(x.to(self.device, non_blocking=True) for x in weights)) for weights in packed]

    def _parked(self, weights: ConvWeights | None) -> ConvWeights | None:
        # Pinned memory makes the upload at the start of each decode a few milliseconds.
        pinned = self.device.type == "cuda"
        return weights and ConvWeights(
            *(torch.empty_like(x, device="cpu", pin_memory=pinned).copy_(x) for x in weights)
        )
