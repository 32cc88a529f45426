"""What the VAEs with GroupNorm share: the blocks of Stable Diffusion's AutoencoderKL, under ComfyUI's names."""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from ...errors import UnknownVAEError
from ..network.recipes import (
    Filters,
    Shape,
    first_of,
    over_patches,
    renamed,
    side_by_side,
    stored_filters,
    stored_gain_and_shift,
)
from ..network.steps import LATENT, PIXELS, Attention, Conv, Edges, GroupNorm, Step
from .recogniser import Shapes

STREAM, RGB, WIDTHS = "stream", 3, (128, 256, 512, 512)

_BRANCH = "branch"


def pointwise(name: str, channels_in: int, channels: int) -> Filters:
    return stored_filters(name, (channels, channels_in, 1, 1))


def _norm(name: str, channels: int, source: str = STREAM, silu: bool = True) -> GroupNorm:
    if channels % GroupNorm.groups:
        raise UnknownVAEError(f"its {name} has {channels} channels, which do not make {GroupNorm.groups} groups")
    return GroupNorm(stored_gain_and_shift(name, channels), source, _BRANCH, silu)


def _attention_block(name: str, channels: int) -> Iterator[Step]:
    yield _norm(f"{name}.norm", channels, silu=False)
    yield Conv(side_by_side(*(pointwise(f"{name}.{part}", channels, channels) for part in "qkv")), _BRANCH, _BRANCH)
    yield Attention(_BRANCH, _BRANCH)
    yield Conv(pointwise(f"{name}.proj_out", channels, channels), _BRANCH, STREAM, residual=STREAM)


@dataclass(frozen=True)
class Blocks:
    """For a family whose convolutions have these taps and edges."""

    taps: Shape
    edges: Edges

    def conv(self, name: str, channels_in: int, channels: int, source: str = STREAM, target: str = STREAM) -> Conv:
        return Conv(stored_filters(name, (channels, channels_in, *self.taps)), source, target, edges=self.edges)

    def _residual_block(self, name: str, channels_in: int, channels: int) -> Iterator[Step]:
        yield _norm(f"{name}.norm1", channels_in)
        if channels_in != channels:
            yield Conv(pointwise(f"{name}.nin_shortcut", channels_in, channels), STREAM, STREAM)
        yield self.conv(f"{name}.conv1", channels_in, channels, _BRANCH, _BRANCH)
        yield _norm(f"{name}.norm2", channels, _BRANCH)
        yield replace(self.conv(f"{name}.conv2", channels, channels, _BRANCH), residual=STREAM)

    def _level(self, name: str, blocks: int, channels_in: int, channels: int) -> Iterator[Step]:
        for block in range(blocks):
            yield from self._residual_block(f"{name}.block.{block}", channels if block else channels_in, channels)

    def middle(self, network: str, channels: int) -> Iterator[Step]:
        yield from self._residual_block(f"{network}.mid.block_1", channels, channels)
        yield from _attention_block(f"{network}.mid.attn_1", channels)
        yield from self._residual_block(f"{network}.mid.block_2", channels, channels)

    def decoder(
        self, source: str, channels: int, widths: Sequence[int], upsampler: Callable[[str, int, int], Iterable[Step]]
    ) -> Iterator[Step]:
        """`widths` go from the picture down, as levels are numbered. `upsampler` gets a name, a level and its width."""
        yield self.conv("decoder.conv_in", channels, channels := widths[-1], source)
        yield from self.middle("decoder", channels)
        for level in reversed(range(len(widths))):
            yield from self._level(f"decoder.up.{level}", 3, channels, channels := widths[level])
            if level:
                yield from upsampler(f"decoder.up.{level}.upsample", level, channels)
        yield _norm("decoder.norm_out", channels)
        yield self.conv("decoder.conv_out", channels, RGB, _BRANCH, PIXELS)

    def encoder_levels(self, widths: Sequence[int], strides: Sequence[tuple[int, Shape]]) -> Iterator[Step]:
        """The first levels end by halving the sides, each with its stride in time and its taps."""
        first = self.conv("encoder.conv_in", RGB, widths[0], PIXELS)
        yield replace(first, filters=over_patches(first.filters))
        for level, (channels_in, channels) in enumerate(itertools.pairwise((widths[0], *widths))):
            yield from self._level(f"encoder.down.{level}", 2, channels_in, channels)
            for time_stride, taps in strides[level : level + 1]:
                filters = stored_filters(f"encoder.down.{level}.downsample.conv", (channels, channels, *taps))
                edges = replace(self.edges, pads_in_front=False)
                yield Conv(filters, STREAM, STREAM, edges=edges, stride=2, time_stride=time_stride)

    def encoder_head(
        self, channels: int, latent_channels: int, has_quant_conv: bool, target: str = LATENT
    ) -> Iterator[Step]:
        """The second half of the last filters gives a variance, which is not used."""
        moments = 2 * latent_channels
        yield _norm("encoder.norm_out", channels)
        last = self.conv("encoder.conv_out", channels, moments, _BRANCH)
        if has_quant_conv:
            yield last
            last = Conv(pointwise("quant_conv", moments, moments), STREAM, STREAM)
        yield replace(last, filters=first_of(last.filters, latent_channels), target=target)


def widths_in(shapes: Shapes, levels: str) -> list[int]:
    """`levels` is "decoder.up" or "encoder.down"."""
    gains = (shapes.get(f"{levels}.{level}.block.0.norm2.weight", ()) for level in itertools.count())
    return [gain[0] for gain in itertools.takewhile(lambda gain: gain and gain[0], gains)]


_DIFFUSERS_NAMES = (
    (r"^(?:decoder|encoder)\.((?:post_)?quant_conv)\.", r"\1."),
    (r"\.down_blocks\.", ".down."),
    (r"\.mid_block\.resnets\.0\.", ".mid.block_1."),
    (r"\.mid_block\.resnets\.1\.", ".mid.block_2."),
    (r"\.mid_block\.attentions\.0\.", ".mid.attn_1."),
    (r"\.resnets\.", ".block."),
    (r"\.(up|down)samplers\.0\.", r".\1sample."),
    (r"\.conv_shortcut\.", ".nin_shortcut."),
    (r"\.conv_norm_out\.", ".norm_out."),
    (r"attn_1\.group_norm\.", "attn_1.norm."),
    (r"attn_1\.(?:to_)?([qkv])(?:uery|ey|alue)?\.", r"attn_1.\1."),
    (r"attn_1\.(?:to_out\.0|proj_attn)\.", "attn_1.proj_out."),
)


def original_name(key: str) -> str:
    # diffusers numbers the decoder's levels in the order in which they run.
    key = re.sub(r"\.up_blocks\.(\d)\.", lambda match: f".up.{len(WIDTHS) - 1 - int(match[1])}.", key)
    return renamed(key, _DIFFUSERS_NAMES)
