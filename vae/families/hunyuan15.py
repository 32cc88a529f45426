"""The HunyuanVideo 1.5 decoder: 32 latent channels, 4x in time and 16x in space.

It attends over the whole clip at the lowest resolution, and is causal after that.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ..network.description import Description
from ..network.recipes import (
    Filters,
    Shape,
    for_a_repeated_frame,
    picked,
    plus_input,
    renamed,
    side_by_side,
    stored_cube,
    stored_filters,
    stored_gain,
)
from ..network.steps import LATENT, PIXELS, Attention, Conv, Edges, Norm, Statistics, Step
from .recogniser import Recogniser

FAMILY = "HunyuanVideo 1.5"
LATENT_CHANNELS = 32
STATISTICS = Statistics(mean=(0,), deviation=(1 / 1.03682,))
# ComfyUI's blocks have a projection that this decoder never uses.
KEYS = re.compile(r"decoder\.(?!.*\.temb_proj\.)")

_WIDTHS = (1024, 1024, 512, 256, 128)
_BLOCKS_IN_LEVEL, _LEVELS_THAT_DOUBLE_FRAMES, IMAGE_CHANNELS = 3, 2, 3
EDGES = Edges(space="replicate", time="replicate")
STREAM, BRANCH = "stream", "branch"


def norm(name: str, channels: int, source: str, silu: bool = True) -> Norm:
    return Norm(stored_gain(f"{name}.gamma", (channels, 1, 1, 1)), source, BRANCH, silu)


def residual_block(name: str, channels: int) -> Iterator[Step]:
    yield norm(f"{name}.norm1", channels, STREAM)
    yield Conv(stored_cube(f"{name}.conv1", channels, channels), BRANCH, BRANCH, edges=EDGES)
    yield norm(f"{name}.norm2", channels, BRANCH)
    yield Conv(stored_cube(f"{name}.conv2", channels, channels), BRANCH, STREAM, residual=STREAM, edges=EDGES)


def _attention_block(name: str, channels: int) -> Iterator[Step]:
    *qkv, out = (
        stored_filters(f"{name}.{part}", (channels, channels, 1, 1, 1)) for part in ("q", "k", "v", "proj_out")
    )
    yield norm(f"{name}.norm", channels, STREAM, silu=False)
    yield Conv(side_by_side(*qkv), BRANCH, BRANCH)
    yield Attention(BRANCH, BRANCH, whole_clip=True)
    yield Conv(out, BRANCH, STREAM, residual=STREAM)


def middle(network: str, channels: int) -> Iterator[Step]:
    yield from residual_block(f"{network}.mid.block_1", channels)
    yield from _attention_block(f"{network}.mid.attn_1", channels)
    yield from residual_block(f"{network}.mid.block_2", channels)


def _plus_repeated_input(filters: Filters) -> Filters:
    """The shortcut repeats each channel until there is one for every filter."""
    count, channels_in = filters.shape[:2]
    return plus_input(filters, lambda index: index * channels_in // count)


def _upsampler(name: str, channels_in: int, channels: int, frame_split: int) -> Conv:
    filters, first = stored_cube(f"{name}.conv", 4 * frame_split * channels, channels_in), None
    if frame_split > 1:
        # The first frame takes every other block of filters, and has a shortcut of its own.
        blocks = picked(filters, 4 * channels, lambda index: index + index // channels * channels)
        first = _plus_repeated_input(for_a_repeated_frame(blocks))
    options: dict[str, Any] = {"frame_split": frame_split, "pixel_split": 2, "first_frame": first}
    return Conv(_plus_repeated_input(filters), STREAM, STREAM, edges=EDGES, **options)


def _steps(widths: Sequence[int]) -> Iterator[Step]:
    yield Conv(
        _plus_repeated_input(stored_cube("decoder.conv_in", widths[0], LATENT_CHANNELS)), LATENT, STREAM, edges=EDGES
    )
    yield from middle("decoder", widths[0])
    for level, channels in enumerate(widths):
        for block in range(_BLOCKS_IN_LEVEL):
            yield from residual_block(f"decoder.up.{level}.block.{block}", channels)
        if level + 1 < len(widths):
            frame_split = 2 if level < _LEVELS_THAT_DOUBLE_FRAMES else 1
            yield _upsampler(f"decoder.up.{level}.upsample", channels, widths[level + 1], frame_split)
    yield norm("decoder.norm_out", widths[-1], STREAM)
    yield Conv(stored_cube("decoder.conv_out", IMAGE_CHANNELS, widths[-1]), BRANCH, PIXELS, edges=EDGES)


def describe(widths: Sequence[int] = _WIDTHS) -> Description:
    return Description(FAMILY, LATENT_CHANNELS, tuple(_steps(widths)), statistics=STATISTICS)


def level_widths(shapes: Mapping[str, Shape], levels: str) -> list[int] | None:
    gains = [shapes.get(f"{levels}.{level}.block.0.norm1.gamma", ()) for level in range(len(_WIDTHS))]
    return [shape[0] for shape in gains] if all(shape and shape[0] for shape in gains) else None


def describe_like(shapes: Mapping[str, Shape], config: Mapping[str, Any] | None) -> Description | None:
    widths = level_widths(shapes, "decoder.up")
    return describe(widths) if widths else None


_DIFFUSERS_NAMES = (
    (r"\.mid_block\.resnets\.0\.", ".mid.block_1."),
    (r"\.mid_block\.resnets\.1\.", ".mid.block_2."),
    (r"\.mid_block\.attentions\.0\.(to_)?", ".mid.attn_1."),
    (r"^decoder\.up_blocks\.(\d+)\.resnets\.", r"decoder.up.\1.block."),
    (r"^decoder\.up_blocks\.(\d+)\.upsamplers\.0\.", r"decoder.up.\1.upsample."),
)


def original_name(key: str) -> str:
    return renamed(key, _DIFFUSERS_NAMES)


DECODER = Recogniser(KEYS, original_name, describe_like)
