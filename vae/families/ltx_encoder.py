"""The LTX encoders, 0.9 to 2.5. Unlike the decoders they are causal, and have neither a timestep nor noise."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from ...errors import UnknownVAEError
from ..network.description import Description
from ..network.recipes import Shape, first_of, folding, stored_cube
from ..network.steps import LATENT, PIXELS, Conv, Edges, LatentScaling, Shortcut, Step
from . import ltx
from .ltx import BRANCH, DEVIATION, FAMILY, IMAGE_CHANNELS, LATENT_CHANNELS, MEAN, STREAM
from .ltx_config import ENCODER_0_9_5, STRIDES, Block, Config, encoder_suggested_by, parse_encoder_config
from .recogniser import Recogniser

KEYS = re.compile(rf"encoder\.|({DEVIATION}|{MEAN})$")
original_name = ltx.original_name


def _downsampler(name: str, channels_in: int, channels: int, block: Block, edges: Edges) -> Iterator[Step]:
    frames, side = STRIDES[block.kind]
    strides: dict[str, Any] = {"stride": side, "time_stride": frames}
    if not block.residual:
        yield Conv(stored_cube(name, channels, channels_in), STREAM, STREAM, edges=edges, **strides)
        return
    # A convolution to few channels, which are then folded. So is the input.
    few = channels // (frames * side**2)
    shortcut = Shortcut(folding(channels_in, channels, frames, side), "replicate")
    yield Conv(stored_cube(f"{name}.conv", few, channels_in), STREAM, BRANCH, edges=edges)
    fold = folding(few, channels, frames, side)
    yield Conv(fold, BRANCH, STREAM, residual=STREAM, edges=Edges(time="replicate"), shortcut=shortcut, **strides)


def _steps(config: Config, channels: int, moments: int) -> Iterator[Step]:
    parts = ltx.Steps(config)
    first = stored_cube("encoder.conv_in", channels, IMAGE_CHANNELS * config.patch**2)
    yield Conv(first, PIXELS, STREAM, edges=parts.edges)
    for index, block in enumerate(config.blocks):
        name, channels_in, channels = f"encoder.down_blocks.{index}", channels, channels * block.multiplier
        if block.kind in STRIDES:
            yield from _downsampler(name, channels_in, channels, block, parts.edges)
        else:
            yield from parts.residual_blocks(name, channels_in, channels, block)
    yield parts.norm(STREAM, channels)
    head = first_of(stored_cube("encoder.conv_out", moments, channels), LATENT_CHANNELS)
    yield Conv(head, BRANCH, LATENT, edges=parts.edges)


def describe(config: Config = ENCODER_0_9_5, width: int = 128, moments: int = LATENT_CHANNELS + 1) -> Description:
    """The last layer has `moments` filters. Those beyond the latent's give a variance, which is not used."""
    steps = tuple(_steps(config, width, moments))
    return Description(FAMILY, LATENT_CHANNELS, steps, config.patch, LatentScaling(DEVIATION, MEAN))


def describe_like(shapes: Mapping[str, Shape], config: Mapping[str, Any] | None) -> Description | None:
    first, head = (shapes.get(f"encoder.{name}.conv.weight", ()) for name in ("conv_in", "conv_out"))
    if len(first) != 5 or 0 in first or "encoder.down_blocks.0.res_blocks.0.conv1.conv.weight" not in shapes:
        if "encoder.mid_block.resnets.0.conv1.conv.weight" in shapes and first[1:2] == (16 * IMAGE_CHANNELS,):
            raise UnknownVAEError(ltx.DIFFUSERS_COPY)
        return None
    structure = parse_encoder_config(config) if config else encoder_suggested_by(shapes)
    ltx.check_layer_count(structure, shapes)
    has_all_variances = head[:1] == (2 * LATENT_CHANNELS,)
    return describe(structure, first[0], LATENT_CHANNELS + (LATENT_CHANNELS if has_all_variances else 1))


ENCODER = Recogniser(KEYS, original_name, describe_like)
