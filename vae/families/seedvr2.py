"""SeedVR2: AutoencoderKL with causal 3x3x3 convolutions. 16 latent channels, 4x in time and 8x in space."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from ..network.description import Description
from ..network.recipes import constant_one, picked, split_then_convolved
from ..network.steps import LATENT, Conv, Edges, Shortcut, Step
from . import kl_parts as parts
from .kl_parts import STREAM, WIDTHS
from .recogniser import Config, Recogniser, Shapes

FAMILY = "SeedVR2"
LATENT_CHANNELS = 16

_BLOCKS, _LATENT_GAIN = parts.Blocks((3, 3, 3), Edges(time="replicate")), 0.9152
_ONES = "ones"


def _upsampler(name: str, level: int, channels: int) -> Iterator[Step]:
    conv, frame_filters = _BLOCKS.conv(f"{name}.conv", channels, channels), 4 * channels
    if level == 1:
        # As one layer it keeps small frames for its history, and does less than half the work.
        split = parts.pointwise(f"{name}.upscale_conv", channels, frame_filters)
        filters, of_ones = split_then_convolved(split, conv.filters)
        yield Conv(constant_one(channels), STREAM, _ONES)
        shortcut = Shortcut(of_ones, "zeros")
        yield replace(conv, filters=filters, pixel_split=2, near_taps=True, residual=_ONES, shortcut=shortcut)
        return

    def source_of(index: torch.Tensor) -> torch.Tensor:
        """As stored, they are ordered by (row, column, frame, channel)."""
        return (index // channels % 4 * 2 + index // frame_filters) * channels + index % channels

    split = parts.pointwise(f"{name}.upscale_conv", channels, 2 * frame_filters)
    first, both = (picked(split, frames * frame_filters, source_of) for frames in (1, 2))
    yield Conv(both, STREAM, STREAM, frame_split=2, pixel_split=2, first_frame=first)
    yield conv


def describe(widths: Sequence[int] = WIDTHS) -> Description:
    steps = tuple(_BLOCKS.decoder(LATENT, LATENT_CHANNELS, widths, _upsampler))
    return Description(FAMILY, LATENT_CHANNELS, steps, latent_gain=_LATENT_GAIN)


def describe_encoder(widths: Sequence[int] = WIDTHS) -> Description:
    steps = (
        *_BLOCKS.encoder_levels(widths, [(1, (1, 3, 3)), (2, _BLOCKS.taps), (2, _BLOCKS.taps)]),
        *_BLOCKS.middle("encoder", widths[-1]),
        *_BLOCKS.encoder_head(widths[-1], LATENT_CHANNELS, has_quant_conv=False),
    )
    return Description(FAMILY, LATENT_CHANNELS, steps, pixel_taps=3, latent_gain=_LATENT_GAIN)


def _decoder_like(shapes: Shapes, config: Config) -> Description | None:
    widths = parts.widths_in(shapes, "decoder.up")
    return describe(widths) if len(widths) == 4 and "decoder.up.1.upsample.upscale_conv.weight" in shapes else None


def _encoder_like(shapes: Shapes, config: Config) -> Description | None:
    widths, first_halving = parts.widths_in(shapes, "encoder.down"), "encoder.down.0.downsample.conv.weight"
    return describe_encoder(widths) if len(widths) == 4 and shapes.get(first_halving, ())[2:] == (1, 3, 3) else None


DECODER = Recogniser(re.compile(r"(decoder|post_quant_conv)\."), parts.original_name, _decoder_like)
ENCODER = Recogniser(re.compile(r"(encoder|quant_conv)\."), parts.original_name, _encoder_like)
