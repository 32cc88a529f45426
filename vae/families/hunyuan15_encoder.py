"""The HunyuanVideo 1.5 encoder. It is causal until it attends over the whole clip, at the lowest resolution."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ..network.description import Description
from ..network.recipes import Shape, first_of, folding, over_patches, renamed, stored_cube
from ..network.steps import LATENT, PIXELS, Conv, Edges, Shortcut, Step
from . import hunyuan15
from .hunyuan15 import BRANCH, EDGES, FAMILY, IMAGE_CHANNELS, LATENT_CHANNELS, STATISTICS, STREAM
from .recogniser import Recogniser

KEYS = re.compile(r"encoder\.(?!.*\.temb_proj\.)")

_WIDTHS = (128, 256, 512, 1024, 1024)
_BLOCKS_IN_LEVEL, _LEVELS_THAT_HALVE_FRAMES = 2, (2, 3)


def _downsampler(name: str, channels_in: int, channels: int, frames: int) -> Iterator[Step]:
    """A convolution to few channels, which are then folded. So is the input, whose first frame has no partner."""
    few = channels // (4 * frames)
    alone = folding(channels_in, channels, side=2, channel_last=True) if frames > 1 else None
    shortcut = Shortcut(folding(channels_in, channels, frames, side=2, channel_last=True), "replicate", alone)
    yield Conv(stored_cube(f"{name}.conv", few, channels_in), STREAM, BRANCH, edges=EDGES)
    yield Conv(
        folding(few, channels, frames, side=2, channel_last=True), BRANCH, STREAM,
        residual=STREAM, edges=Edges(time="replicate"), stride=2, time_stride=frames, shortcut=shortcut,
    )  # fmt: skip


def _steps(widths: Sequence[int]) -> Iterator[Step]:
    yield Conv(over_patches(stored_cube("encoder.conv_in", widths[0], IMAGE_CHANNELS)), PIXELS, STREAM, edges=EDGES)
    for level, channels in enumerate(widths):
        for block in range(_BLOCKS_IN_LEVEL):
            yield from hunyuan15.residual_block(f"encoder.down.{level}.block.{block}", channels)
        if level + 1 < len(widths):
            frames = 2 if level in _LEVELS_THAT_HALVE_FRAMES else 1
            yield from _downsampler(f"encoder.down.{level}.downsample", channels, widths[level + 1], frames)
    yield from hunyuan15.middle("encoder", channels)
    # The second half of these filters gives a variance, which is not used.
    moments = stored_cube("encoder.conv_out", 2 * LATENT_CHANNELS, channels)
    yield hunyuan15.norm("encoder.norm_out", channels, STREAM)
    yield Conv(first_of(folding(channels, 2 * LATENT_CHANNELS), LATENT_CHANNELS), STREAM, STREAM)
    yield Conv(first_of(moments, LATENT_CHANNELS), BRANCH, LATENT, residual=STREAM, edges=EDGES)


def describe(widths: Sequence[int] = _WIDTHS) -> Description:
    return Description(FAMILY, LATENT_CHANNELS, tuple(_steps(widths)), statistics=STATISTICS, pixel_taps=3)


def describe_like(shapes: Mapping[str, Shape], config: Mapping[str, Any] | None) -> Description | None:
    widths = hunyuan15.level_widths(shapes, "encoder.down")
    return describe(widths) if widths else None


_DIFFUSERS_NAMES = (
    (r"^encoder\.down_blocks\.(\d+)\.resnets\.", r"encoder.down.\1.block."),
    (r"^encoder\.down_blocks\.(\d+)\.downsamplers\.0\.", r"encoder.down.\1.downsample."),
)


def original_name(key: str) -> str:
    return renamed(hunyuan15.original_name(key), _DIFFUSERS_NAMES)


ENCODER = Recogniser(KEYS, original_name, describe_like)
