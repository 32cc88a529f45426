"""The 2-D AutoencoderKL of SD 1.5, SDXL, Flux 1 and Flux 2: images at 8x.

Flux 2 folds each 2x2 square of that latent into one pixel, as (channel, row, column), and standardises it.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from ..network.description import Description
from ..network.recipes import Filters, Pair, Weights, folding
from ..network.steps import LATENT, Conv, Edges, Step
from . import kl_parts as parts
from .kl_parts import STREAM, WIDTHS
from .recogniser import Config, Recogniser, Shapes

_BLOCKS = parts.Blocks((3, 3), Edges())
_MEAN, _VARIANCE, _EPSILON = "bn.running_mean", "bn.running_var", 1e-4
# By their latent's channels: a name, and the models that have a VAE of that very structure.
_KINDS = {4: ("Stable Diffusion", "SD 1.5 and SDXL"), 16: ("Flux 1", "Flux 1 and SD3")}


def _mean_and_deviation(weights: Weights) -> Pair:
    return weights[_MEAN].float(), (weights[_VARIANCE].float() + _EPSILON).sqrt()


def _unfolding(channels: int) -> Conv:
    def read(weights: Weights, _: torch.dtype) -> Pair:
        mean, deviation = _mean_and_deviation(weights)
        sources = torch.arange(4 * channels, device="cpu").view(channels, 4).T.flatten()
        return deviation.diag()[sources, :, None, None, None], mean[sources]

    stored = dict.fromkeys((_MEAN, _VARIANCE), (4 * channels,))
    return Conv(Filters((4 * channels, 4 * channels, 1, 1, 1), stored, read), LATENT, STREAM, pixel_split=2)


def _folding(channels: int) -> Conv:
    fold = folding(channels, 4 * channels, side=2)

    def read(weights: Weights, _: torch.dtype) -> Pair:
        (weight, _bias), (mean, deviation) = fold.read(weights, torch.float32), _mean_and_deviation(weights)
        return weight / deviation.view(-1, 1, 1, 1, 1), -mean / deviation

    stored = dict.fromkeys((_MEAN, _VARIANCE), (4 * channels,))
    return Conv(Filters(fold.shape, stored, read), STREAM, LATENT, stride=2)


def _upsampler(name: str, level: int, channels: int) -> Iterator[Step]:
    yield replace(_BLOCKS.conv(f"{name}.conv", channels, channels), upsample=True)


def _described(steps: Sequence[Step], channels: int, folds: bool, pixel_taps: int = 1) -> Description:
    family, sharers = ("Flux 2", None) if folds else _KINDS.get(channels, ("AutoencoderKL", "several models"))
    channels *= 4 if folds else 1
    return Description(family, channels, tuple(steps), statistics=sharers, pixel_taps=pixel_taps, images_only=True)


def describe(
    channels: int = 16, widths: Sequence[int] = WIDTHS, has_quant_conv: bool = False, folds: bool = False
) -> Description:
    """The default is Flux 1. `channels` are the latent's, before any folding."""
    steps: list[Step] = [_unfolding(channels)] if folds else []
    if has_quant_conv:
        steps.append(Conv(parts.pointwise("post_quant_conv", channels, channels), STREAM if steps else LATENT, STREAM))
    steps += _BLOCKS.decoder(STREAM if steps else LATENT, channels, widths, _upsampler)
    return _described(steps, channels, folds)


def describe_encoder(
    channels: int = 16, widths: Sequence[int] = WIDTHS, has_quant_conv: bool = False, folds: bool = False
) -> Description:
    steps = (
        *_BLOCKS.encoder_levels(widths, [(1, _BLOCKS.taps)] * (len(widths) - 1)),
        *_BLOCKS.middle("encoder", widths[-1]),
        *_BLOCKS.encoder_head(widths[-1], channels, has_quant_conv, STREAM if folds else LATENT),
        *([_folding(channels)] if folds else []),
    )
    return _described(steps, channels, folds, pixel_taps=3)


def _decoder_like(shapes: Shapes, config: Config) -> Description | None:
    first, widths = shapes.get("decoder.conv_in.weight", ()), parts.widths_in(shapes, "decoder.up")
    if len(first) != 4 or 0 in first or not widths:
        return None
    return describe(first[1], widths, "post_quant_conv.weight" in shapes, _MEAN in shapes)


def _encoder_like(shapes: Shapes, config: Config) -> Description | None:
    last, widths = shapes.get("encoder.conv_out.weight", ()), parts.widths_in(shapes, "encoder.down")
    if len(last) != 4 or last[0] < 2 or not widths:
        return None
    return describe_encoder(last[0] // 2, widths, "quant_conv.weight" in shapes, _MEAN in shapes)


DECODER = Recogniser(re.compile(r"(decoder|post_quant_conv)\.|bn\.(?!num_)"), parts.original_name, _decoder_like)
ENCODER = Recogniser(re.compile(r"(encoder|quant_conv)\.|bn\.(?!num_)"), parts.original_name, _encoder_like)
