"""The Wan 2.1 and Wan 2.2 encoders.

Wan 2.2 starts from patches of 2x2 pixels, and adds each level's input, averaged down, to that level's output.
"""

import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ..network.description import Description
from ..network.recipes import Shape, first_of, folding, in_space_then_time, over_patches, renamed, stored_filters
from ..network.steps import LATENT, PIXELS, Conv, Edges, Shortcut, Step
from . import wan21, wan22
from . import wan_parts as parts
from .recogniser import Recogniser
from .wan_parts import CUBE, LEVEL_INPUT, POINT, STREAM

KEYS = re.compile(r"(encoder|conv1)\.")

_LEVEL_WIDTHS, _BLOCKS_IN_LEVEL = (1, 2, 4, 4), 2


def _downsampler(name: str, channels: int, halves_frames: bool) -> Conv:
    spatial = stored_filters(f"{name}.resample.1", (channels, channels, 3, 3))
    conv = Conv(spatial, STREAM, STREAM, edges=Edges(pads_in_front=False), stride=2)
    if not halves_frames:
        return conv
    # The clip's first frame is only made smaller.
    temporal = stored_filters(f"{name}.time_conv", (channels, channels, 3, 1, 1))
    return replace(conv, filters=in_space_then_time(spatial, temporal), time_stride=2, first_frame=spatial)


def levels(widths: Sequence[int], member: Callable[[int, int], str], adds_input: bool, taps: Shape) -> Iterator[Step]:
    """All but the last halve the sides, and all of those but the first halve the frames."""
    level_input = LEVEL_INPUT if adds_input else STREAM
    for level, (channels_in, channels) in enumerate(itertools.pairwise((widths[0], *widths))):
        yield from parts.residual_block(member(level, 0), channels_in, channels, level_input, taps=taps)
        yield from parts.residual_block(member(level, 1), channels, channels, taps=taps)
        if level + 1 < len(widths):
            conv = _downsampler(member(level, _BLOCKS_IN_LEVEL), channels, halves_frames=level > 0)
            if adds_input:
                shortcut = Shortcut(folding(channels_in, channels, conv.time_stride, side=2), time_edge="zeros")
                conv = replace(conv, target=LEVEL_INPUT, residual=LEVEL_INPUT, shortcut=shortcut)
            yield conv
        elif adds_input:
            yield Conv(folding(channels, channels), STREAM, STREAM, residual=LEVEL_INPUT)


def end(channels: int, latent_channels: int, taps: Shape) -> Iterator[Step]:
    """The second half of the last filters gives a variance, which is not used."""
    moments = 2 * latent_channels
    yield from parts.middle_blocks("encoder", channels, taps=taps)
    yield from parts.head("encoder", channels, moments, STREAM, taps)
    yield Conv(first_of(stored_filters("conv1", (moments, moments, *POINT)), latent_channels), STREAM, LATENT)


def _member_21(level: int, index: int) -> str:
    return f"encoder.downsamples.{level * (_BLOCKS_IN_LEVEL + 1) + index}"


def member_22(level: int, index: int) -> str:
    return f"encoder.downsamples.{level}.downsamples.{index}"


def describe_21(width: int = 96, image_channels: int = 3) -> Description:
    first = Conv(over_patches(stored_filters("encoder.conv1", (width, image_channels, *CUBE))), PIXELS, STREAM)
    widths = [multiplier * width for multiplier in _LEVEL_WIDTHS]
    steps = first, *levels(widths, _member_21, False, CUBE), *end(widths[-1], wan21.LATENT_CHANNELS, CUBE)
    return Description(
        wan21.FAMILY, wan21.LATENT_CHANNELS, steps, statistics=wan21.STATISTICS,
        pixel_taps=3, narrowest_frame_pairs=widths[-1],
    )  # fmt: skip


def describe_22(width: int = 160) -> Description:
    first = Conv(stored_filters("encoder.conv1", (width, wan22.PATCH_CHANNELS, *CUBE)), PIXELS, LEVEL_INPUT)
    widths = [multiplier * width for multiplier in _LEVEL_WIDTHS]
    steps = first, *levels(widths, member_22, True, CUBE), *end(widths[-1], wan22.LATENT_CHANNELS, CUBE)
    return Description(wan22.FAMILY, wan22.LATENT_CHANNELS, steps, wan22.PATCH, statistics=wan22.STATISTICS)


def describe_like(shapes: Mapping[str, Shape], config: Mapping[str, Any] | None) -> Description | None:
    first = shapes.get("encoder.conv1.weight", ())
    if len(first) != 5 or 0 in first:
        return None
    if f"{member_22(0, 0)}.residual.0.gamma" in shapes:
        return describe_22(width=first[0])
    return describe_21(*first[:2]) if f"{_member_21(0, 0)}.residual.0.gamma" in shapes else None


_DIFFUSERS_NAMES = (
    (r"^quant_conv\.", "conv1."),
    (r"^encoder\.down_blocks\.(\d+)\.resnets\.", r"encoder.downsamples.\1.downsamples."),
    (r"^encoder\.down_blocks\.(\d+)\.downsampler\.", rf"encoder.downsamples.\1.downsamples.{_BLOCKS_IN_LEVEL}."),
    (r"^encoder\.down_blocks\.", "encoder.downsamples."),
)


def original_name(key: str) -> str:
    return renamed(parts.shared_original_name(key), _DIFFUSERS_NAMES)


ENCODER = Recogniser(KEYS, original_name, describe_like)
