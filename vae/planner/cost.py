"""About how long a stage takes by either algorithm. Time is counted in multiply-adds."""

from dataclasses import replace
from typing import NamedTuple

from ...kernels.conv.layer import Route
from ...kernels.conv.winograd import Winograd
from ...kernels.layout.frames import ceil_div
from ..network.stage import Stage
from ..network.steps import Attention, Conv

Size = tuple[int, int]

# A launch idles each block of a card for about this long.
_LAUNCH = 8e7
_WINOGRAD_LAUNCHES = 3
# For a smaller gain, Winograd is not worth its error.
_WINOGRAD_SHARE = 0.8


class Price(NamedTuple):
    frame_cost: float
    """For one input frame."""
    winograd_bytes: int = 0
    """0 for the direct algorithm."""


class StageCost:
    def __init__(self, stage: Stage, length: int, route: Route, winograd: Winograd | None) -> None:
        """In a clip of which `length` frames enter the stage."""
        self._stage, self._length, self.layer = stage, length, stage.layer
        self._grain = route.grain(stage.layer) if stage.layer else None
        self._winograd = winograd if winograd and stage.layer and winograd.serves(stage.layer) else None
        if stage.layer and isinstance(stage.step, Conv) and stage.step.edges.time == "zeros":
            # Taps that read zeros before the clip's start are skipped, so a still image needs less.
            self.layer = replace(stage.layer, time_taps=min(length, stage.layer.time_taps))

    def attended_pixels(self, size: Size) -> int:
        return size[0] * size[1] * (self._length if self._stage.look_ahead else 1)

    def price(self, output_size: Size, chunk: int, may_use_winograd: bool) -> Price:
        """By the better algorithm, for `chunk` frames to a call."""
        height, width = output_size[0] // self._stage.scale, output_size[1] // self._stage.scale
        chunk = min(chunk, self._length)
        direct = self._direct(height, width, chunk)
        if may_use_winograd and self._winograd and self.layer and self._grain:
            call = self.layer, height, width, chunk
            cost = (self._winograd.cost(*call) + _WINOGRAD_LAUNCHES * _LAUNCH * self._grain.at_once) / chunk
            if cost < _WINOGRAD_SHARE * direct:
                return Price(cost, self._winograd.scratch_bytes(*call))
        return Price(direct)

    def _direct(self, height: int, width: int, chunk: int) -> float:
        layer, grain = self.layer, self._grain
        if isinstance(self._stage.step, Attention):
            return 2 * height * width * self.attended_pixels((height, width)) * self._stage.out_channels
        if layer is None or grain is None:
            return _LAUNCH
        pieces = chunk * ceil_div(height, grain.height) * ceil_div(width, grain.width) * grain.pieces_to_a_place
        # A folded upsampling has four phases, each of 4/9 of the taps.
        multiply_adds = layer.weight_count * (2 if layer.upsample else 1)
        piece = grain.height * grain.width * multiply_adds / grain.pieces_to_a_place
        return (ceil_div(pieces, grain.at_once) * piece + _LAUNCH) * grain.at_once / chunk
