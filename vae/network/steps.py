"""The language in which a VAE family describes its decoder and its encoder.

Each is a list of steps that read and write named values, one (H, W, C) tensor for each frame. A decoder's first step
reads LATENT and its last writes PIXELS, in about -1..1. An encoder goes from PIXELS to LATENT.
"""

import enum
from dataclasses import KW_ONLY, dataclass

from .recipes import Affine, Filters

LATENT = "latent"
PIXELS = "pixels"


@dataclass(frozen=True)
class Norm:
    """RMS norm over channels, then SiLU. It follows the Conv that writes `source`."""

    affine: Affine
    source: str
    target: str
    silu: bool = True
    epsilon: float = 0
    """Added to the mean square."""
    groups: int = 0


@dataclass(frozen=True)
class GroupNorm(Norm):
    """Standardises each group of channels over a whole frame, and each frame by itself."""

    epsilon: float = 1e-6
    """Added to the variance."""
    groups: int = 32


@dataclass(frozen=True)
class Edges:
    """What a convolution reads beyond the clip."""

    space: str = "zeros"
    time: str = "zeros"
    """Or "replicate", which any look-ahead needs."""
    look_ahead: int = 0
    """How many time taps read later frames."""
    pads_in_front: bool = True
    """Without, only the right and the bottom are padded."""


class FirstFrame(enum.Enum):
    """How a convolution that splits frames makes only one of the clip's first."""

    PASSES = enum.auto()
    """It goes through unchanged, and later frames do not see it."""
    KEEPS_LAST_PART = enum.auto()


@dataclass(frozen=True)
class Shortcut:
    """Filters that bring a residual to a convolution's size. They take its strides, or its split of pixels."""

    filters: Filters
    time_edge: str
    first_frame: Filters | None = None


@dataclass(frozen=True)
class Conv:
    filters: Filters
    source: str
    target: str
    _: KW_ONLY
    residual: str | None = None
    edges: Edges = Edges()
    upsample: bool = False
    """Enlarge 2x first. The residual is still small then, with as many channels or twice as many."""
    frame_split: int = 1
    pixel_split: int = 1
    """The filters are ordered by (frame, row, column, channel) of what one pixel is split into."""
    first_frame: FirstFrame | Filters | None = None
    """Or filters of its own, with one time tap."""
    noise: str | None = None
    """The key of (C, 1, 1) strengths with which one plane of noise is added to every frame."""
    stride: int = 1
    time_stride: int = 1
    """Output frame j is the one whose taps end at input frame j * time_stride."""
    shortcut: Shortcut | None = None
    near_taps: bool = False
    """As for a ConvLayer."""


@dataclass(frozen=True)
class Attention:
    """Self-attention within each frame, or the whole clip; `source` holds queries, keys and values side by side."""

    source: str
    target: str
    whole_clip: bool = False


@dataclass(frozen=True)
class Standardise:
    """Gives each pixel's channels a mean of 0 and a variance of 1."""

    source: str
    target: str
    epsilon: float


Operation = Conv | Attention | Standardise
Step = Norm | Operation


@dataclass(frozen=True)
class LatentScaling:
    """Before a decoder's first step, a share of the latent is replaced by noise, and each channel scaled and shifted.

    After an encoder's last step, the scale and the shift are taken out.
    """

    deviation_key: str
    mean_key: str
    noise_share: float = 0


@dataclass(frozen=True)
class Statistics:
    """What is taken out of each channel. One value may stand for every channel."""

    mean: tuple[float, ...]
    deviation: tuple[float, ...]


@dataclass(frozen=True)
class Mosaic:
    """A model that is defined on short parts of a clip and on tiles of them, each encoded as if it were alone."""

    tile: int
    least_overlap: int
    """Both in pixels. Overlaps are blended."""
    part_frames: int
    dropped_latents: int
    """From the end of a clip, after its last part has been filled up with its last frame."""
