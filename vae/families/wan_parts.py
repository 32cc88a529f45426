"""What the Wan decoders and encoders share: their blocks, their start and end, and diffusers' names for these."""

import re
from collections.abc import Callable, Iterator

from ..network.recipes import Shape, renamed, stored_filters, stored_gain
from ..network.steps import LATENT, PIXELS, Attention, Conv, FirstFrame, Norm, Step

KEYS = re.compile(r"(decoder|conv2)\.")
BLOCKS_IN_LEVEL = 3
LEVEL_WIDTHS = (4, 4, 2, 1)
"""In multiples of the last level's channels. The first two levels end by doubling the frames."""
STREAM, LEVEL_INPUT = "stream", "level input"

CUBE, POINT = (3, 3, 3), (1, 1, 1)
_BRANCH = "branch"


def residual_block(
    name: str, channels_in: int, channels: int, source: str = STREAM, target: str = STREAM, taps: Shape = CUBE
) -> Iterator[Step]:
    yield Norm(stored_gain(f"{name}.residual.0.gamma", (channels_in, 1, 1, 1)), source, _BRANCH)
    if channels_in != channels:
        yield Conv(stored_filters(f"{name}.shortcut", (channels, channels_in, *POINT)), source, STREAM)
        source = STREAM
    yield Conv(stored_filters(f"{name}.residual.2", (channels, channels_in, *taps)), _BRANCH, _BRANCH)
    yield Norm(stored_gain(f"{name}.residual.3.gamma", (channels, 1, 1, 1)), _BRANCH, _BRANCH)
    yield Conv(stored_filters(f"{name}.residual.6", (channels, channels, *taps)), _BRANCH, target, residual=source)


def _attention_block(name: str, channels: int) -> Iterator[Step]:
    yield Norm(stored_gain(f"{name}.norm.gamma", (channels, 1, 1)), STREAM, _BRANCH, silu=False)
    yield Conv(stored_filters(f"{name}.to_qkv", (3 * channels, channels, 1, 1)), _BRANCH, _BRANCH)
    yield Attention(_BRANCH, _BRANCH)
    yield Conv(stored_filters(f"{name}.proj", (channels, channels, 1, 1)), _BRANCH, STREAM, residual=STREAM)


def middle_blocks(network: str, channels: int, target: str = STREAM, taps: Shape = CUBE) -> Iterator[Step]:
    yield from residual_block(f"{network}.middle.0", channels, channels, taps=taps)
    yield from _attention_block(f"{network}.middle.1", channels)
    yield from residual_block(f"{network}.middle.2", channels, channels, target=target, taps=taps)


def middle(latent_channels: int, channels: int, target: str = STREAM, taps: Shape = CUBE) -> Iterator[Step]:
    """From the latent to the first level's input."""
    yield Conv(stored_filters("conv2", (latent_channels, latent_channels, *POINT)), LATENT, STREAM)
    yield Conv(stored_filters("decoder.conv1", (channels, latent_channels, *taps)), STREAM, STREAM)
    yield from middle_blocks("decoder", channels, target, taps)


def doubling_frames(name: str, channels: int) -> Conv:
    shape = (2 * channels, channels, 3, 1, 1)
    return Conv(
        stored_filters(f"{name}.time_conv", shape), STREAM, STREAM, frame_split=2, first_frame=FirstFrame.PASSES
    )


def head(network: str, channels_in: int, channels: int, target: str = PIXELS, taps: Shape = CUBE) -> Iterator[Step]:
    yield Norm(stored_gain(f"{network}.head.0.gamma", (channels_in, 1, 1, 1)), STREAM, _BRANCH)
    yield Conv(stored_filters(f"{network}.head.2", (channels, channels_in, *taps)), _BRANCH, target)


_DIFFUSERS_NAMES = (
    (r"^post_quant_conv\.", "conv2."),
    (r"^(decoder|encoder)\.conv_in\.", r"\1.conv1."),
    (r"^(decoder|encoder)\.norm_out\.", r"\1.head.0."),
    (r"^(decoder|encoder)\.conv_out\.", r"\1.head.2."),
    (r"(\.\d+)\.norm1\.", r"\1.residual.0."),
    (r"(\.\d+)\.conv1\.", r"\1.residual.2."),
    (r"(\.\d+)\.norm2\.", r"\1.residual.3."),
    (r"(\.\d+)\.conv2\.", r"\1.residual.6."),
    (r"\.conv_shortcut\.", ".shortcut."),
    (r"\.mid_block\.resnets\.0\.", ".middle.0."),
    (r"\.mid_block\.attentions\.0\.", ".middle.1."),
    (r"\.mid_block\.resnets\.1\.", ".middle.2."),
)


def shared_original_name(key: str) -> str:
    """Translates all of diffusers' naming but that of the levels."""
    return renamed(key, _DIFFUSERS_NAMES)


def original_name(key: str, level_member: Callable[[int, int], str]) -> str:
    """The original (and ComfyUI's) name for a key that may be in diffusers' naming.

    `level_member(level, index)` names a level's blocks, and after them its upsampler.
    """
    key = shared_original_name(key)
    if match := re.match(r"decoder\.up_blocks\.(\d+)\.(?:resnets\.(\d+)|upsamplers\.0|upsampler)(?=\.)", key):
        key = level_member(int(match[1]), int(match[2] or BLOCKS_IN_LEVEL)) + key[match.end() :]
    return key
