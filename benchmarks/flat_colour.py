"""Whether a decoder's error draws a grid on a flat colour.

Wan 2.2's patches and upsampling give even its fp32 decode a pattern, so it is the error that is looked at.
"""

import torch

from ..vae.families import wan22
from .harness.measure import Decode, with_winograd_column
from .harness.report import Row

LATENT_SIZE = (3, 48, 48)
# Zero padding reaches 276 pixels into the picture. Cutting this much leaves 192 of 768, a whole number of each period.
_BORDER = 288
# A 4-pixel tile's side in the picture, at the last level and at the first.
_PERIODS = (8, 64)
_LEVELS = 255


def flat_latent() -> torch.Tensor:
    values = torch.randn(1, wan22.LATENT_CHANNELS, 1, 1, 1, generator=torch.Generator().manual_seed(0))
    return values.repeat(1, 1, *LATENT_SIZE)


def _interior(frames: torch.Tensor) -> torch.Tensor:
    return frames[0, :, _BORDER:-_BORDER, _BORDER:-_BORDER].double()


def _spread(error: torch.Tensor, period: int) -> float:
    """Of (F, H, W, C): the largest mean by position in a tile minus the smallest, in the colour where that is most."""
    tiles = error.unflatten(2, (-1, period)).unflatten(1, (-1, period))
    by_position = tiles.mean((0, 1, 3)).flatten(0, 1)
    return float((by_position.amax(0) - by_position.amin(0)).max())


def grid_columns(reference: torch.Tensor, decode: Decode, latent: torch.Tensor) -> Row:
    """In 8-bit levels."""
    frames, launches = with_winograd_column(decode, latent)
    error = _LEVELS * (_interior(frames.to(reference)) - _interior(reference))
    spreads = {f"spread over {period} px": _spread(error, period) for period in _PERIODS}
    return {"RMS error": float(error.square().mean().sqrt()), **spreads, **launches}
