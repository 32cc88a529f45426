"""The Wan 2.1 decoder, which Qwen-Image shares: 16 latent channels, 4x in time and 8x in space."""

from collections.abc import Iterator, Mapping
from typing import Any

from ..network.description import Description
from ..network.recipes import Shape, stored_filters
from ..network.steps import Conv, Step
from . import wan_parts as parts
from .wan_parts import BLOCKS_IN_LEVEL, LEVEL_WIDTHS, STREAM

FAMILY = "Wan 2.1"
LATENT_CHANNELS = 16
DECODER_KEYS = parts.DECODER_KEYS


def _steps(width: int, image_channels: int) -> Iterator[Step]:
    channels = LEVEL_WIDTHS[0] * width
    yield from parts.middle(LATENT_CHANNELS, channels)
    for level, multiplier in enumerate(LEVEL_WIDTHS):
        for block in range(BLOCKS_IN_LEVEL):
            yield from parts.residual_block(_level_member(level, block), channels, multiplier * width)
            channels = multiplier * width
        upsampler = _level_member(level, BLOCKS_IN_LEVEL)
        if level < 2:
            yield parts.doubling_frames(upsampler, channels)
        if level < 3:
            yield Conv(
                stored_filters(f"{upsampler}.resample.1", (channels // 2, channels, 3, 3)),
                STREAM,
                STREAM,
                upsample=True,
            )
            channels //= 2
    yield from parts.head(width, image_channels)


def _level_member(level: int, index: int) -> str:
    """The checkpoint numbers all blocks and upsamplers in one sequence."""
    return f"decoder.upsamples.{level * (BLOCKS_IN_LEVEL + 1) + index}"


def describe(width: int = 96, image_channels: int = 3) -> Description:
    return Description(FAMILY, LATENT_CHANNELS, tuple(_steps(width, image_channels)), frame_rate=16)


def describe_like(shapes: Mapping[str, Shape], config: Mapping[str, Any] | None) -> Description | None:
    """The description at the widths that `shapes` suggest, or None if they are plainly of another family."""
    head = shapes.get("decoder.head.2.weight", ())
    if len(head) != 5 or 0 in head or "decoder.upsamples.0.residual.0.gamma" not in shapes:
        return None
    return describe(width=head[1], image_channels=head[0])


def original_name(key: str) -> str:
    return parts.original_name(key, _level_member)
