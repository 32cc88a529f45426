"""The Wan 2.2 decoder: 48 latent channels, 4x in time and 16x in space.

Unlike Wan 2.1, it adds each level's input to that level's enlarged output, and ends in patches of 2x2 pixels.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from ..network.description import Description
from ..network.recipes import Shape, stored_filters
from ..network.steps import Conv, Statistics, Step
from . import wan_parts as parts
from .recogniser import Recogniser
from .wan_parts import BLOCKS_IN_LEVEL, CUBE, LEVEL_INPUT, LEVEL_WIDTHS, STREAM

FAMILY = "Wan 2.2"
LATENT_CHANNELS = 48
STATISTICS = Statistics(
    mean=(
        -0.2289, -0.0052, -0.1323, -0.2339, -0.2799, 0.0174, 0.1838, 0.1557, -0.1382, 0.0542, 0.2813, 0.0891,
        0.1570, -0.0098, 0.0375, -0.1825, -0.2246, -0.1207, -0.0698, 0.5109, 0.2665, -0.2108, -0.2158, 0.2502,
        -0.2055, -0.0322, 0.1109, 0.1567, -0.0729, 0.0899, -0.2799, -0.1230, -0.0313, -0.1649, 0.0117, 0.0723,
        -0.2839, -0.2083, -0.0520, 0.3748, 0.0152, 0.1957, 0.1433, -0.2944, 0.3573, -0.0548, -0.1681, -0.0667,
    ),
    deviation=(
        0.4765, 1.0364, 0.4514, 1.1677, 0.5313, 0.4990, 0.4818, 0.5013, 0.8158, 1.0344, 0.5894, 1.0901,
        0.6885, 0.6165, 0.8454, 0.4978, 0.5759, 0.3523, 0.7135, 0.6804, 0.5833, 1.4146, 0.8986, 0.5659,
        0.7069, 0.5338, 0.4889, 0.4917, 0.4069, 0.4999, 0.6866, 0.4093, 0.5709, 0.6065, 0.6415, 0.4944,
        0.5726, 1.2042, 0.5458, 1.6887, 0.3971, 1.0600, 0.3943, 0.5537, 0.5444, 0.4089, 0.7468, 0.7744,
    ),
)  # fmt: skip
PATCH = 2
PATCH_CHANNELS = 3 * PATCH**2


def level(index: int, channels_in: int, channels: int, taps: Shape = CUBE) -> Iterator[Step]:
    """Its residual blocks."""
    yield from parts.residual_block(level_member(index, 0), channels_in, channels, LEVEL_INPUT, taps=taps)
    for block in range(1, BLOCKS_IN_LEVEL):
        yield from parts.residual_block(level_member(index, block), channels, channels, taps=taps)


def upsampler(index: int, channels: int) -> Conv:
    filters = stored_filters(f"{level_member(index, BLOCKS_IN_LEVEL)}.resample.1", (channels, channels, 3, 3))
    return Conv(filters, STREAM, LEVEL_INPUT, residual=LEVEL_INPUT, upsample=True)


def _steps(width: int) -> Iterator[Step]:
    channels = LEVEL_WIDTHS[0] * width
    yield from parts.middle(LATENT_CHANNELS, channels, target=LEVEL_INPUT)
    for index, multiplier in enumerate(LEVEL_WIDTHS):
        yield from level(index, channels, channels := multiplier * width)
        if index < 2:
            yield parts.doubling_frames(level_member(index, BLOCKS_IN_LEVEL), channels)
        if index < 3:
            yield upsampler(index, channels)
    yield from parts.head("decoder", width, PATCH_CHANNELS)


def level_member(level: int, index: int) -> str:
    return f"decoder.upsamples.{level}.upsamples.{index}"


def describe(width: int = 256) -> Description:
    steps = tuple(_steps(width))
    return Description(FAMILY, LATENT_CHANNELS, steps, PATCH, statistics=STATISTICS, narrowest_squares=512)


def describe_like(shapes: Mapping[str, Shape], config: Mapping[str, Any] | None) -> Description | None:
    head = shapes.get("decoder.head.2.weight", ())
    if len(head) != 5 or 0 in head or f"{level_member(0, 0)}.residual.0.gamma" not in shapes:
        return None
    return describe(width=head[1])


def original_name(key: str) -> str:
    return parts.original_name(key, level_member)


DECODER = Recogniser(parts.KEYS, original_name, describe_like)
