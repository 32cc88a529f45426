"""The Wan 2.2 decoder: 48 latent channels, 4x in time and 16x in space.

Unlike Wan 2.1, it adds each level's input to that level's enlarged output, and ends in patches of 2x2 pixels.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from ..network.description import Description
from ..network.recipes import Shape, stored_filters
from ..network.steps import Conv, Step
from . import wan_parts as parts
from .wan_parts import BLOCKS_IN_LEVEL, LEVEL_WIDTHS, STREAM

FAMILY = "Wan 2.2"
LATENT_CHANNELS = 48
DECODER_KEYS = parts.DECODER_KEYS

_PATCH, _IMAGE_CHANNELS = 2, 3
_LEVEL_INPUT = "level input"


def _steps(width: int) -> Iterator[Step]:
    channels = LEVEL_WIDTHS[0] * width
    yield from parts.middle(LATENT_CHANNELS, channels, target=_LEVEL_INPUT)
    for level, multiplier in enumerate(LEVEL_WIDTHS):
        for block in range(BLOCKS_IN_LEVEL):
            source = STREAM if block else _LEVEL_INPUT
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
                _LEVEL_INPUT,
                residual=_LEVEL_INPUT,
                upsample=True,
            )
    yield from parts.head(width, _IMAGE_CHANNELS * _PATCH**2)


def _level_member(level: int, index: int) -> str:
    return f"decoder.upsamples.{level}.upsamples.{index}"


def describe(width: int = 256) -> Description:
    return Description(FAMILY, LATENT_CHANNELS, tuple(_steps(width)), _PATCH)


def describe_like(shapes: Mapping[str, Shape], config: Mapping[str, Any] | None) -> Description | None:
    """The description at the width that `shapes` suggest, or None if they are plainly of another family."""
    head = shapes.get("decoder.head.2.weight", ())
    if len(head) != 5 or 0 in head or f"{_level_member(0, 0)}.residual.0.gamma" not in shapes:
        return None
    return describe(width=head[1])


def original_name(key: str) -> str:
    return parts.original_name(key, _level_member)
