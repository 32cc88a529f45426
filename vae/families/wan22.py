"""The Wan 2.2 decoder: 48 latent channels, 4x in time and 16x in space.

Unlike Wan 2.1, it adds each level's input to that level's enlarged output, and ends in patches of 2x2 pixels.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from ..network.description import Description
from ..network.recipes import Shape, stored_filters
from ..network.steps import Conv, LatentStatistics, Step
from . import wan_parts as parts
from .wan_parts import BLOCKS_IN_LEVEL, LEVEL_INPUT, LEVEL_WIDTHS, STREAM

FAMILY = "Wan 2.2"
LATENT_CHANNELS = 48
KEYS = parts.KEYS
STATISTICS = LatentStatistics(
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


def _steps(width: int) -> Iterator[Step]:
    channels = LEVEL_WIDTHS[0] * width
    yield from parts.middle(LATENT_CHANNELS, channels, target=LEVEL_INPUT)
    for level, multiplier in enumerate(LEVEL_WIDTHS):
        for block in range(BLOCKS_IN_LEVEL):
            source = STREAM if block else LEVEL_INPUT
            yield from parts.residual_block(_level_member(level, block), channels, multiplier * width, source)
            channels = multiplier * width
        upsampler = _level_member(level, BLOCKS_IN_LEVEL)
        if level < 2:
            yield parts.doubling_frames(upsampler, channels)
        if level < 3:
            shape = (channels, channels, 3, 3)
            yield Conv(
                stored_filters(f"{upsampler}.resample.1", shape),
                STREAM,
                LEVEL_INPUT,
                residual=LEVEL_INPUT,
                upsample=True,
            )
    yield from parts.head("decoder", width, PATCH_CHANNELS)


def _level_member(level: int, index: int) -> str:
    return f"decoder.upsamples.{level}.upsamples.{index}"


def describe(width: int = 256) -> Description:
    return Description(FAMILY, LATENT_CHANNELS, tuple(_steps(width)), PATCH, statistics=STATISTICS)


def describe_like(shapes: Mapping[str, Shape], config: Mapping[str, Any] | None) -> Description | None:
    """The description at the width that `shapes` suggest, or None if they are plainly of another family."""
    head = shapes.get("decoder.head.2.weight", ())
    if len(head) != 5 or 0 in head or f"{_level_member(0, 0)}.residual.0.gamma" not in shapes:
        return None
    return describe(width=head[1])


def original_name(key: str) -> str:
    return parts.original_name(key, _level_member)
