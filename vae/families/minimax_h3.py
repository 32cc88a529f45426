"""MiniMax H3's encoder: 24 latent channels and 16x in space. It is defined on tiles of 17 frames."""

import re
from collections.abc import Sequence

from ...errors import UnknownVAEError
from ..network.description import Description
from ..network.steps import Edges, LatentScaling, Mosaic, Statistics
from . import kl_parts as parts
from .recogniser import Config, Recogniser, Shapes

FAMILY = "MiniMax H3"
LATENT_CHANNELS = 24
MOSAIC = Mosaic(tile=256, least_overlap=64, part_frames=17, dropped_latents=3)

_BLOCKS, _SCALE = parts.Blocks((3, 3, 3), Edges("reflect")), 16
_IMAGENET = Statistics(mean=(0.485, 0.456, 0.406), deviation=(0.229, 0.224, 0.225))


def describe_encoder(widths: Sequence[int] = (128, 256, 256, 512, 512, 1024), mosaic: Mosaic = MOSAIC) -> Description:
    steps = (
        *_BLOCKS.encoder_levels(widths, [(time_stride, _BLOCKS.taps) for time_stride in (1, 2, 2, 1)]),
        *_BLOCKS.encoder_head(widths[-1], LATENT_CHANNELS, has_quant_conv=True),
    )
    scaling = LatentScaling("latents_std", "latents_mean")
    return Description(
        FAMILY, LATENT_CHANNELS, steps, latent_scaling=scaling, pixel_taps=3, pixel_statistics=_IMAGENET, mosaic=mosaic
    )


def _mosaic_in(config: Config) -> Mosaic:
    """The host's settings, which other nodes may change."""
    settings = config or {}
    tile, overlap = settings.get("tile_size", MOSAIC.tile), settings.get("tile_overlap_min", MOSAIC.least_overlap)
    usual = {"tiling": True, "clip_length": MOSAIC.part_frames, "token_drop": MOSAIC.dropped_latents}
    is_on_grid = all(isinstance(size, int) and size % _SCALE == 0 for size in (tile, overlap)) and 0 < overlap < tile
    if not is_on_grid or any(settings.get(name, value) != value for name, value in usual.items()):
        raise UnknownVAEError(f"it is a {FAMILY} VAE whose tiles or clips have been changed")
    return Mosaic(tile, overlap, MOSAIC.part_frames, MOSAIC.dropped_latents)


def _encoder_like(shapes: Shapes, config: Config) -> Description | None:
    widths = parts.widths_in(shapes, "encoder.down")
    is_3d = len(shapes.get("encoder.conv_in.weight", ())) == 5
    return describe_encoder(widths, _mosaic_in(config)) if len(widths) == 6 and is_3d else None


ENCODER = Recogniser(re.compile(r"(encoder|quant_conv)\.|latents_(mean|std)$"), parts.original_name, _encoder_like)
