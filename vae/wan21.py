"""The Wan 2.1 decoder, which Qwen-Image shares: 16 latent channels, 4x in time and 8x in space."""

import re
from collections.abc import Iterator, Mapping

from .steps import LATENT, PIXELS, Attention, Conv, Description, Norm, Shape, Step

FAMILY = "Wan 2.1"
LATENT_CHANNELS = 16
DECODER_PREFIXES = ("decoder.", "conv2.")

_CUBE, _POINT = (3, 3, 3), (1, 1, 1)
_BLOCKS_IN_LEVEL = 3
_STREAM, _BRANCH = "stream", "branch"


def _residual_block(name: str, channels_in: int, channels: int) -> Iterator[Step]:
    yield Norm(f"{name}.residual.0.gamma", (channels_in, 1, 1, 1), _STREAM, _BRANCH)
    if channels_in != channels:
        yield Conv(f"{name}.shortcut", (channels, channels_in, *_POINT), _STREAM, _STREAM)
    yield Conv(f"{name}.residual.2", (channels, channels_in, *_CUBE), _BRANCH, _BRANCH)
    yield Norm(f"{name}.residual.3.gamma", (channels, 1, 1, 1), _BRANCH, _BRANCH)
    yield Conv(f"{name}.residual.6", (channels, channels, *_CUBE), _BRANCH, _STREAM, residual=_STREAM)


def _attention_block(name: str, channels: int) -> Iterator[Step]:
    yield Norm(f"{name}.norm.gamma", (channels, 1, 1), _STREAM, _BRANCH, silu=False)
    yield Conv(f"{name}.to_qkv", (3 * channels, channels, 1, 1), _BRANCH, _BRANCH)
    yield Attention(_BRANCH, _BRANCH)
    yield Conv(f"{name}.proj", (channels, channels, 1, 1), _BRANCH, _STREAM, residual=_STREAM)


def _upsampler(name: str, channels: int, in_time: bool) -> Iterator[Step]:
    if in_time:
        shape = (2 * channels, channels, 3, 1, 1)
        yield Conv(f"{name}.time_conv", shape, _STREAM, _STREAM, frame_split=2, skips_first_frame=True)
    yield Conv(f"{name}.resample.1", (channels // 2, channels, 3, 3), _STREAM, _STREAM, upsample=True)


def _steps(width: int, image_channels: int) -> Iterator[Step]:
    channels = 4 * width
    yield Conv("conv2", (LATENT_CHANNELS, LATENT_CHANNELS, *_POINT), LATENT, _STREAM)
    yield Conv("decoder.conv1", (channels, LATENT_CHANNELS, *_CUBE), _STREAM, _STREAM)
    yield from _residual_block("decoder.middle.0", channels, channels)
    yield from _attention_block("decoder.middle.1", channels)
    yield from _residual_block("decoder.middle.2", channels, channels)

    for level, multiplier in enumerate((4, 4, 2, 1)):
        for block in range(_BLOCKS_IN_LEVEL):
            yield from _residual_block(_level_member(level, block), channels, multiplier * width)
            channels = multiplier * width
        if level < 3:
            yield from _upsampler(_level_member(level, _BLOCKS_IN_LEVEL), channels, in_time=level < 2)
            channels //= 2

    yield Norm("decoder.head.0.gamma", (width, 1, 1, 1), _STREAM, _BRANCH)
    yield Conv("decoder.head.2", (image_channels, width, *_CUBE), _BRANCH, PIXELS)


def _level_member(level: int, index: int) -> str:
    """The checkpoint numbers all blocks and upsamplers in one sequence."""
    return f"decoder.upsamples.{level * (_BLOCKS_IN_LEVEL + 1) + index}"


def describe(width: int = 96, image_channels: int = 3) -> Description:
    return Description(FAMILY, LATENT_CHANNELS, tuple(_steps(width, image_channels)))


def describe_like(shapes: Mapping[str, Shape]) -> Description | None:
    """The description at the widths that `shapes` suggest, or None if they are plainly of another family."""
    head = shapes.get("decoder.head.2.weight", ())
    if len(head) != 5 or 0 in head or "decoder.upsamples.0.residual.0.gamma" not in shapes:
        return None
    return describe(width=head[1], image_channels=head[0])


_DIFFUSERS_NAMES = (
    (r"^post_quant_conv\.", "conv2."),
    (r"^decoder\.conv_in\.", "decoder.conv1."),
    (r"^decoder\.norm_out\.", "decoder.head.0."),
    (r"^decoder\.conv_out\.", "decoder.head.2."),
    (r"(resnets\.\d+)\.norm1\.", r"\1.residual.0."),
    (r"(resnets\.\d+)\.conv1\.", r"\1.residual.2."),
    (r"(resnets\.\d+)\.norm2\.", r"\1.residual.3."),
    (r"(resnets\.\d+)\.conv2\.", r"\1.residual.6."),
    (r"\.conv_shortcut\.", ".shortcut."),
    (r"^decoder\.mid_block\.resnets\.0\.", "decoder.middle.0."),
    (r"^decoder\.mid_block\.attentions\.0\.", "decoder.middle.1."),
    (r"^decoder\.mid_block\.resnets\.1\.", "decoder.middle.2."),
)


def original_name(key: str) -> str:
    """The original (and ComfyUI's) name for a decoder key that may be in diffusers' naming."""
    for pattern, replacement in _DIFFUSERS_NAMES:
        key = re.sub(pattern, replacement, key)
    if match := re.match(r"decoder\.up_blocks\.(\d+)\.(resnets|upsamplers)\.(\d+)", key):
        index = int(match[3]) + (_BLOCKS_IN_LEVEL if match[2] == "upsamplers" else 0)
        key = _level_member(int(match[1]), index) + key[match.end() :]
    return key
