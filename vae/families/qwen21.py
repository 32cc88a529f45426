"""Qwen-Image 2.1: RGBA images, 64 latent channels and 16x. It is Wan 2.2 with five levels, on a clip's first frame.

Its files also hold layers that would change the number of frames. They never run.
"""

import re
from collections.abc import Iterator

from ..network.description import Description
from ..network.recipes import folding, over_patches, picked, stored_filters
from ..network.steps import PIXELS, Conv, Statistics, Step
from ..network.stills import for_stills
from . import wan22, wan_encoder
from . import wan_parts as parts
from .recogniser import Config, Recogniser, Shapes
from .wan_parts import LEVEL_INPUT

FAMILY = "Qwen-Image 2.1"
LATENT_CHANNELS = 64
STATISTICS = Statistics(
    mean=(
        0.5126, 0.7721, -0.0631, 1.3506, -0.7855, -2.1025, -0.3458, 1.3722, 1.8873, -1.7177, -0.6510,
        0.2732, 0.7562, -0.6163, -1.0277, 3.8363, 2.0210, 0.0472, 0.9320, 2.0087, 2.4954, -0.1391,
        -1.4249, 1.8464, -0.5236, 1.2826, 3.7046, -1.3035, 2.7286, -1.4518, -1.9036, -1.9955, -0.0342,
        -1.0265, -0.7636, 3.0555, 0.0746, -3.0751, -0.1076, 1.7376, -1.0914, -1.9435, -0.2784, -1.3680,
        0.4809, -0.4433, 0.3764, 0.5729, -2.0595, 1.0960, -1.3260, -2.0211, -5.0179, 0.5275, 4.0162,
        1.8505, 0.3026, 1.9373, 1.4937, 0.2632, 0.5547, -1.7121, -0.1562, 0.0304,
    ),
    deviation=(
        3.2001, 3.2936, 3.4321, 3.0091, 3.1061, 4.0379, 4.0705, 3.7910, 3.0785, 3.6500, 3.9308,
        3.0904, 2.8778, 3.7675, 3.7320, 5.0756, 3.2864, 4.0397, 3.1317, 4.0443, 2.9249, 3.9454,
        3.0988, 4.2489, 3.4896, 3.8513, 3.9323, 3.4719, 3.7498, 4.2830, 3.5694, 4.2467, 3.9037,
        3.2947, 5.0770, 3.5075, 3.2700, 3.4767, 2.8063, 5.1125, 3.5327, 4.7833, 3.1286, 4.1819,
        3.8527, 3.8312, 3.5605, 4.3875, 3.9624, 4.0168, 3.5643, 4.0550, 5.5614, 4.2963, 4.4080,
        3.4959, 3.8747, 3.7608, 3.5735, 3.1490, 3.7662, 3.6746, 3.4563, 3.8161,
    ),
)  # fmt: skip

_RGBA, _SQUARE, _MULTIPLIERS = 4, (1, 3, 3), (1, 2, 4, 8, 8)


def _decoder_steps(width: int) -> Iterator[Step]:
    channels = _MULTIPLIERS[-1] * width
    yield from parts.middle(LATENT_CHANNELS, channels, LEVEL_INPUT, _SQUARE)
    for level, multiplier in enumerate(reversed(_MULTIPLIERS)):
        channels_in, channels = channels, multiplier * width
        yield from wan22.level(level, channels_in, channels, _SQUARE)
        if level == 2:
            # This shortcut would spread each two channels over two frames, of which a still keeps the second.
            odd = picked(folding(channels_in, channels_in), channels, lambda index: 2 * index + 1)
            yield Conv(odd, LEVEL_INPUT, LEVEL_INPUT)
        if level < 4:
            yield wan22.upsampler(level, channels)
    yield from parts.head("decoder", width, _RGBA, taps=_SQUARE)


def describe(width: int = 144) -> Description:
    return Description(FAMILY, LATENT_CHANNELS, tuple(_decoder_steps(width)), statistics=STATISTICS, images_only=True)


def describe_encoder(width: int = 96) -> Description:
    widths = [multiplier * width for multiplier in _MULTIPLIERS]
    steps = (
        Conv(over_patches(stored_filters("encoder.conv1", (width, _RGBA, *_SQUARE))), PIXELS, LEVEL_INPUT),
        *wan_encoder.levels(widths, wan_encoder.member_22, True, _SQUARE),
        *wan_encoder.end(widths[-1], LATENT_CHANNELS, _SQUARE),
    )
    return for_stills(
        Description(FAMILY, LATENT_CHANNELS, steps, statistics=STATISTICS, pixel_taps=3, images_only=True)
    )


def _decoder_like(shapes: Shapes, config: Config) -> Description | None:
    gain = shapes.get(f"{wan22.level_member(4, 0)}.residual.3.gamma", ())
    return describe(gain[0]) if gain and 0 not in gain else None


def _encoder_like(shapes: Shapes, config: Config) -> Description | None:
    first = shapes.get("encoder.conv1.weight", ())
    has_five_levels = f"{wan_encoder.member_22(4, 0)}.residual.0.gamma" in shapes
    return describe_encoder(first[0]) if has_five_levels and first and 0 not in first else None


DECODER = Recogniser(re.compile(r"(decoder|conv2)\.(?!.*time_conv)"), wan22.original_name, _decoder_like)
ENCODER = Recogniser(re.compile(r"(encoder|conv1)\.(?!.*time_conv)"), wan_encoder.original_name, _encoder_like)
