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
from ..network.steps import LATENT, PIXELS, Attention, Conv, Edges, Norm, Step

FAMILY = "HunyuanVideo 1.5"
LATENT_CHANNELS = 32
# ComfyUI's blocks have a projection that this decoder never uses.
DECODER_KEYS = re.compile(r"decoder\.(?!.*\.temb_proj\.)")

_WIDTHS = (1024, 1024, 512, 256, 128)
_BLOCKS_IN_LEVEL, _LEVELS_THAT_DOUBLE_FRAMES, _IMAGE_CHANNELS = 3, 2, 3
_EDGES = Edges(space="replicate", time="replicate")
_STREAM, _BRANCH = "stream", "branch"


def _norm(name: str, channels: int, source: str, silu: bool = True) -> Norm:
    return Norm(stored_gain(f"{name}.gamma", (channels, 1, 1, 1)), source, _BRANCH, silu)


def _residual_block(name: str, channels: int) -> Iterator[Step]:
    yield _norm(f"{name}.norm1", channels, _STREAM)
    yield Conv(stored_cube(f"{name}.conv1", channels, channels), _BRANCH, _BRANCH, edges=_EDGES)
    yield _norm(f"{name}.norm2", channels, _BRANCH)
    yield Conv(stored_cube(f"{name}.conv2", channels, channels), _BRANCH, _STREAM, residual=_STREAM, edges=_EDGES)


def _attention_block(name: str, channels: int) -> Iterator[Step]:
    *qkv, out = (
        stored_filters(f"{name}.{part}", (channels, channels, 1, 1, 1)) for part in ("q", "k", "v", "proj_out")
    )
    yield _norm(f"{name}.norm", channels, _STREAM, silu=False)
    yield Conv(side_by_side(*qkv), _BRANCH, _BRANCH)
    yield Attention(_BRANCH, _BRANCH, whole_clip=True)
    yield Conv(out, _BRANCH, _STREAM, residual=_STREAM)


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
    return Conv(_plus_repeated_input(filters), _STREAM, _STREAM, edges=_EDGES, **options)


def _steps(widths: Sequence[int]) -> Iterator[Step]:
    yield Conv(
        _plus_repeated_input(stored_cube("decoder.conv_in", widths[0], LATENT_CHANNELS)), LATENT, _STREAM, edges=_EDGES
    )
    yield from _residual_block("decoder.mid.block_1", widths[0])
    yield from _attention_block("decoder.mid.attn_1", widths[0])
    yield from _residual_block("decoder.mid.block_2", widths[0])
    for level, channels in enumerate(widths):
        for block in range(_BLOCKS_IN_LEVEL):
            yield from _residual_block(f"decoder.up.{level}.block.{block}", channels)
        if level + 1 < len(widths):
            frame_split = 2 if level < _LEVELS_THAT_DOUBLE_FRAMES else 1
            yield _upsampler(f"decoder.up.{level}.upsample", channels, widths[level + 1], frame_split)
    yield _norm("decoder.norm_out", widths[-1], _STREAM)
    yield Conv(stored_cube("decoder.conv_out", _IMAGE_CHANNELS, widths[-1]), _BRANCH, PIXELS, edges=_EDGES)


def describe(widths: Sequence[int] = _WIDTHS) -> Description:
    return Description(FAMILY, LATENT_CHANNELS, tuple(_steps(widths)))


def describe_like(shapes: Mapping[str, Shape], config: Mapping[str, Any] | None) -> Description | None:
    """The description at the widths that `shapes` suggest, or None if they are plainly of another family."""
    gains = [shapes.get(f"decoder.up.{level}.block.0.norm1.gamma", ()) for level in range(len(_WIDTHS))]
    return describe([shape[0] for shape in gains]) if all(shape and shape[0] for shape in gains) else None


_DIFFUSERS_NAMES = (
    (r"^decoder\.mid_block\.resnets\.0\.", "decoder.mid.block_1."),
    (r"^decoder\.mid_block\.resnets\.1\.", "decoder.mid.block_2."),
    (r"^decoder\.mid_block\.attentions\.0\.(to_)?", "decoder.mid.attn_1."),
    (r"^decoder\.up_blocks\.(\d+)\.resnets\.", r"decoder.up.\1.block."),
    (r"^decoder\.up_blocks\.(\d+)\.upsamplers\.0\.", r"decoder.up.\1.upsample."),
)


def original_name(key: str) -> str:
    return renamed(key, _DIFFUSERS_NAMES)
