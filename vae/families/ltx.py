"""The LTX decoders, 0.9 to 2.5: 128 latent channels, 8x in time and 32x in space. They look ahead in time."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F

from ...errors import UnknownVAEError
from ..network.description import Description
from ..network.recipes import (
    Affine,
    Pair,
    Shape,
    Weights,
    after_affine,
    picked,
    plus_input,
    stored_cube,
    stored_filters,
    unit_gain,
)
from ..network.steps import LATENT, PIXELS, Conv, Edges, FirstFrame, LatentScaling, Norm, Standardise, Step
from .ltx_config import SPLITS, VERSION_0_9_5, Block, Config, config_suggested_by, parse_config
from .recogniser import Recogniser

FAMILY = "LTX"
LATENT_CHANNELS = 128
DEVIATION, MEAN = "per_channel_statistics.std-of-means", "per_channel_statistics.mean-of-means"
KEYS = re.compile(rf"decoder\.|({DEVIATION}|{MEAN})$")
DIFFUSERS_COPY = "it is diffusers' copy of an LTX VAE, which lacks the original's configuration"

STREAM, BRANCH = "stream", "branch"
IMAGE_CHANNELS, _PIXEL_NORM_EPSILON, _LAYER_NORM_EPSILON = 3, 1e-8, 1e-6
_TIMESTEP_SCALE, _FREQUENCIES, _LONGEST_PERIOD = "decoder.timestep_scale_multiplier", 128, 10_000


def _conditioned(timestep: float, embedder: str, table: str, rows: int, channels: int, shift_row: int) -> Affine:
    """The timestep is fixed, so its embedding is only a shift and a gain: two rows that are added to a table's."""
    first, second, width = (
        f"{embedder}.timestep_embedder.linear_1",
        f"{embedder}.timestep_embedder.linear_2",
        rows * channels,
    )
    stored: dict[str, Shape] = {_TIMESTEP_SCALE: (), table: (rows, channels)}
    for name, inputs in ((first, 2 * _FREQUENCIES), (second, width)):
        stored |= {f"{name}.weight": (width, inputs), f"{name}.bias": (width,)}

    def read(weights: Weights) -> Pair:
        def linear(name: str, x: torch.Tensor, outputs: slice) -> torch.Tensor:
            return (weights[f"{name}.weight"][outputs] * x).sum(1) + weights[f"{name}.bias"][outputs]

        exponents = torch.arange(_FREQUENCIES, dtype=torch.float64, device="cpu") / -_FREQUENCIES
        angles = timestep * float(weights[_TIMESTEP_SCALE]) * _LONGEST_PERIOD**exponents
        hidden = F.silu(linear(first, torch.cat([angles.cos(), angles.sin()]).float(), slice(None)))
        embedding = linear(second, hidden, slice(shift_row * channels, (shift_row + 2) * channels))
        shift, scale = weights[table][shift_row : shift_row + 2] + embedding.view(2, channels)
        return 1 + scale, shift

    return Affine(stored, read)


@dataclass(frozen=True)
class Steps:
    config: Config

    @property
    def edges(self) -> Edges:
        return Edges(self.config.padding_mode, "replicate", look_ahead=0 if self.config.causal else 1)

    def norm(
        self,
        source: str,
        channels: int,
        embedder: str | None = None,
        table: str = "",
        rows: int = 0,
        shift_row: int = 0,
    ) -> Norm:
        affine, timestep = unit_gain(channels), self.config.timestep
        if embedder and timestep is not None:
            affine = _conditioned(timestep, embedder, table, rows, channels, shift_row)
        return Norm(affine, source, BRANCH, epsilon=_PIXEL_NORM_EPSILON)

    def residual_block(
        self, name: str, channels_in: int, channels: int, noise: bool, embedder: str | None = None
    ) -> Iterator[Step]:
        table = f"{name}.scale_shift_table"
        first, second = (f"{name}.per_channel_scale{number}" if noise else None for number in (1, 2))
        yield self.norm(STREAM, channels_in, embedder, table, rows=4)
        if channels_in != channels:
            shortcut = stored_filters(f"{name}.conv_shortcut", (channels, channels_in, 1, 1, 1))
            yield Standardise(STREAM, STREAM, _LAYER_NORM_EPSILON)
            yield Conv(after_affine(f"{name}.norm3.norm", shortcut), STREAM, STREAM)
        yield Conv(stored_cube(f"{name}.conv1", channels, channels_in), BRANCH, BRANCH, edges=self.edges, noise=first)
        yield self.norm(BRANCH, channels, embedder, table, rows=4, shift_row=2)
        filters = stored_cube(f"{name}.conv2", channels, channels)
        yield Conv(filters, BRANCH, STREAM, residual=STREAM, edges=self.edges, noise=second)

    def residual_blocks(self, name: str, channels_in: int, channels: int, block: Block) -> Iterator[Step]:
        if block.kind == "res_x_y":
            yield from self.residual_block(name, channels_in, channels, block.noise)
            return
        for layer in range(block.layers):
            member, embedder = f"{name}.res_blocks.{layer}", f"{name}.time_embedder"
            yield from self.residual_block(member, channels, channels, block.noise, embedder)

    def upsampler(self, name: str, channels_in: int, channels: int, block: Block) -> Conv:
        frames, side = SPLITS[block.kind]
        phases = frames * side**2
        filters = stored_cube(f"{name}.conv", phases * channels, channels_in)
        if block.residual:
            filters = plus_input(filters, lambda index: index % channels_in, time_tap=-1 - self.edges.look_ahead)
        return Conv(
            # As stored, a channel's phases are side by side.
            picked(filters, phases * channels, lambda index: index % channels * phases + index // channels),
            STREAM,
            STREAM,
            edges=self.edges,
            frame_split=frames,
            pixel_split=side,
            first_frame=FirstFrame.KEEPS_LAST_PART if frames > 1 else None,
        )

    def at_width(self, width: int) -> Iterator[Step]:
        channels = width
        for block in reversed(self.config.blocks):
            channels = block.channels_in or channels * block.multiplier
        yield Conv(stored_cube("decoder.conv_in", channels, LATENT_CHANNELS), LATENT, STREAM, edges=self.edges)
        for index, block in enumerate(self.config.blocks):
            name, channels_in = f"decoder.up_blocks.{index}", channels
            channels = block.channels or channels // block.multiplier
            if block.kind in SPLITS:
                yield self.upsampler(name, channels_in, channels, block)
            else:
                yield from self.residual_blocks(name, channels_in, channels, block)
        yield self.norm(STREAM, channels, "decoder.last_time_embedder", "decoder.last_scale_shift_table", rows=2)
        head = stored_cube("decoder.conv_out", IMAGE_CHANNELS * self.config.patch**2, channels)
        yield Conv(head, BRANCH, PIXELS, edges=self.edges)


def describe(config: Config = VERSION_0_9_5, width: int = 128) -> Description:
    scaling = LatentScaling(DEVIATION, MEAN, config.noise_share)
    steps = tuple(Steps(config).at_width(width))
    return Description(FAMILY, LATENT_CHANNELS, steps, config.patch, scaling, narrowest_squares=256)


def check_layer_count(config: Config, shapes: Mapping[str, Shape]) -> None:
    if (layers := sum(block.layers for block in config.blocks)) > len(shapes):
        raise UnknownVAEError(f"its LTX configuration has {layers:,} layers, but it has only {len(shapes)} weights")


def describe_like(shapes: Mapping[str, Shape], config: Mapping[str, Any] | None) -> Description | None:
    head = shapes.get("decoder.conv_out.conv.weight", ())
    if len(head) != 5 or 0 in head or "decoder.up_blocks.0.res_blocks.0.conv1.conv.weight" not in shapes:
        if "decoder.mid_block.resnets.0.conv1.conv.weight" in shapes and head[:1] == (16 * IMAGE_CHANNELS,):
            raise UnknownVAEError(DIFFUSERS_COPY)
        return None
    structure = parse_config(config) if config else config_suggested_by(shapes)
    check_layer_count(structure, shapes)
    return describe(structure, width=head[1])


def original_name(key: str) -> str:
    return key


DECODER = Recogniser(KEYS, original_name, describe_like)
