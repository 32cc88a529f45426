"""The Wan 2.1 decoder, which Qwen-Image shares: 16 latent channels, 4x in time and 8x in space."""

from collections.abc import Iterator, Mapping
from typing import Any

from ..network.description import Description
from ..network.recipes import Shape, stored_filters
from ..network.steps import Conv, Statistics, Step
from . import wan_parts as parts
from .recogniser import Recogniser
from .wan_parts import BLOCKS_IN_LEVEL, LEVEL_WIDTHS, STREAM

FAMILY = "Wan 2.1"
LATENT_CHANNELS = 16
STATISTICS = Statistics(
    mean=(
        -0.7571, -0.7089, -0.9113, 0.1075, -0.1745, 0.9653, -0.1517, 1.5508, 0.4134, -0.0715, 0.5517, -0.3632,
        -0.1922, -0.9497, 0.2503, -0.2921,
    ),
    deviation=(
        2.8184, 1.4541, 2.3275, 2.6558, 1.2196, 1.7708, 2.6052, 2.0743, 3.2687, 2.1526, 2.8652, 1.5579,
        1.6382, 1.1253, 2.8251, 1.9160,
    ),
)  # fmt: skip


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
    yield from parts.head("decoder", width, image_channels)


def _level_member(level: int, index: int) -> str:
    """The checkpoint numbers all blocks and upsamplers in one sequence."""
    return f"decoder.upsamples.{level * (BLOCKS_IN_LEVEL + 1) + index}"


def describe(width: int = 96, image_channels: int = 3) -> Description:
    return Description(
        FAMILY, LATENT_CHANNELS, tuple(_steps(width, image_channels)), frame_rate=16, statistics=STATISTICS
    )


def describe_like(shapes: Mapping[str, Shape], config: Mapping[str, Any] | None) -> Description | None:
    head = shapes.get("decoder.head.2.weight", ())
    if len(head) != 5 or 0 in head or "decoder.upsamples.0.residual.0.gamma" not in shapes:
        return None
    return describe(width=head[1], image_channels=head[0])


def original_name(key: str) -> str:
    return parts.original_name(key, _level_member)


DECODER = Recogniser(parts.KEYS, original_name, describe_like)
