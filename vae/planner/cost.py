"""About how long a stage takes by either algorithm. Time is counted in multiply-adds."""

from collections.abc import Sequence
from typing import NamedTuple

from ...kernels.conv.arithmetic import Arithmetic
from ...kernels.conv.method import Blocks, Method
from ...kernels.conv.winograd import WinogradMethod
from ...kernels.conv.winograd_squares import SQUARE
from ...kernels.layout.frames import ceil_div, round_up
from ..network.stage import Stage
from ..network.steps import Attention, Conv

Size = tuple[int, int]

# For each block of an H100: the time that it idles around a launch, and that small launches wait for the host.
_LAUNCH = 2e8
# Winograd's launches share the host's work on one call, and each further band has three short ones.
_WINOGRAD_LAUNCHES, _BAND_LAUNCHES = 2, 0.5
# For a smaller gain, Winograd is not worth its error.
_WINOGRAD_SHARE = 0.8
# Pairs have most of the same error, so a smaller gain over them will do.
_ALLOWANCE_BESIDE_PAIRS = 1.1
_LARGE_SIDE, _LARGE_CHUNK = 256, 4


def may_outrun(method: WinogradMethod, arithmetic: Arithmetic) -> bool:
    """Whether it pays beside `arithmetic` in a large call. That is settled before the weights are packed."""
    layer = method.layer
    direct = _LARGE_SIDE**2 * _LARGE_CHUNK * layer.weight_count
    rival = direct * arithmetic.relative_time * _ALLOWANCE_BESIDE_PAIRS
    return method.winograd_cost(_LARGE_SIDE, _LARGE_SIDE, _LARGE_CHUNK, layer.time_taps) < _WINOGRAD_SHARE * rival


class Price(NamedTuple):
    frame_cost: float
    """For one input frame."""
    winograd_bytes: int = 0
    """0 for the direct algorithm."""


class StageCost:
    def __init__(self, stage: Stage, methods: Sequence[Method], length: int) -> None:
        """In a clip of which `length` frames enter the stage."""
        self._stage, self._length = stage, length
        self.method = methods[0] if methods else None
        self.time_taps = stage.layer.time_taps if stage.layer else 1
        if isinstance(stage.step, Conv) and stage.step.edges.time == "zeros":
            # Taps that read zeros before the clip's start are skipped, so a still image needs less.
            self.time_taps = min(length, self.time_taps)

    def attended_pixels(self, size: Size) -> int:
        return size[0] * size[1] * (self._length if self._stage.look_ahead else 1)

    def price(self, output_size: Size, chunk: int, may_use_winograd: bool, band_bytes: int) -> Price:
        """By the better algorithm, for `chunk` frames per call."""
        height, width = output_size[0] // self._stage.scale, output_size[1] // self._stage.scale
        chunk = min(chunk, self._length)
        if isinstance(method := self.method, WinogradMethod) and method.arithmetic.squares:
            return self._by_winograd(method, (height + SQUARE - 1, width + SQUARE - 1), chunk, band_bytes)
        direct = self._direct(height, width, chunk)
        if may_use_winograd and isinstance(method, WinogradMethod):
            price = self._by_winograd(method, (height, width), chunk, band_bytes)
            if price.frame_cost < _WINOGRAD_SHARE * direct:
                return price
        return Price(direct)

    def _by_winograd(self, method: WinogradMethod, size: Size, chunk: int, band_bytes: int) -> Price:
        call = *size, chunk, self.time_taps
        workspace = method.winograd_bytes(*call, band_bytes)
        launches = _WINOGRAD_LAUNCHES + _BAND_LAUNCHES * (method.band_count(*call, workspace) - 1)
        return Price((method.winograd_cost(*call) + launches * self._launch_cost(method.blocks)) / chunk, workspace)

    def _launch_cost(self, blocks: Blocks) -> float:
        return _LAUNCH * blocks.relative_speed * blocks.at_once

    def _direct(self, height: int, width: int, chunk: int) -> float:
        if isinstance(self._stage.step, Attention):
            return 2 * height * width * self.attended_pixels((height, width)) * self._stage.out_channels
        if self.method is None:
            return _LAUNCH
        layer, blocks = self.method.layer, self.method.blocks
        made = ceil_div(chunk, layer.time_stride)
        places = ceil_div(height, blocks.height) * ceil_div(width, blocks.width)
        count = ceil_div(made, blocks.frames) * places * blocks.sharing_pixels
        # A folded upsampling has four phases, each of 4/9 of the taps.
        folded = 2 if layer.upsample else 0.5 if layer.near_taps else 1
        multiply_adds = layer.weight_count // layer.time_taps * self.time_taps * folded
        block = blocks.height * blocks.width * multiply_adds / blocks.sharing_pixels * blocks.relative_time
        # A frame without its partner takes three of a pair's four terms.
        block *= blocks.frames * (1 if made >= blocks.frames else 3 / 4)
        return (round_up(count, blocks.at_once) * block + self._launch_cost(blocks)) / (made * layer.time_stride)
