"""The language in which a VAE family describes its decoder.

A decoder is a list of steps. Each reads and writes named values, one (H, W, C) tensor for each frame. The first step
finds the latent in LATENT; the last writes PIXELS, in about -1..1.
"""

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch

from ..kernels.conv import ConvLayer, ConvWeights

LATENT = "latent"
PIXELS = "pixels"

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Norm:
    """RMS norm over channels with the gain stored under `key`, then SiLU. It follows the Conv that writes `source`."""

    key: str
    gain_shape: Shape
    source: str
    target: str
    silu: bool = True


@dataclass(frozen=True)
class Conv:
    """A convolution with `<name>.weight` and `<name>.bias`, causal in time and zero-padded."""

    name: str
    weight_shape: Shape
    """As stored: (O, I, T, H, W), or (O, I, H, W) for one that sees a single frame."""
    source: str
    target: str
    residual: str | None = None
    upsample: bool = False
    """Enlarge 2x first. The residual is still small then, and is enlarged by repeating its channels."""
    frame_split: int = 1
    skips_first_frame: bool = False
    """The clip's first frame passes through unchanged, and later frames do not see it."""


@dataclass(frozen=True)
class Attention:
    """Self-attention within each frame; `source` holds queries, keys and values side by side."""

    source: str
    target: str


Step = Norm | Conv | Attention


@dataclass(frozen=True)
class Stage:
    """What the engine runs as one unit: a step, the norm fused into it, and the values that outlive it."""

    step: Conv | Attention
    norm: Norm | None
    inputs: tuple[tuple[str, int], ...]
    """Every value that is alive before the stage, with its channels."""
    carried: frozenset[str]
    """Those of them that later stages still read."""
    keeps_target: bool
    overwrites_residual: bool
    """Nothing else reads the residual, so the first output takes its place."""

    @functools.cached_property
    def layer(self) -> ConvLayer | None:
        step = self.step
        if not isinstance(step, Conv):
            return None
        filters, in_channels, *kernel = step.weight_shape
        return ConvLayer(
            in_channels=in_channels,
            out_channels=filters // step.frame_split,
            time_taps=kernel[0] if len(kernel) == 3 else 1,
            space_taps=kernel[-1],
            upsample=step.upsample,
            frame_split=step.frame_split,
            keeps_raw=self.keeps_target,
            norm=self.norm is not None,
            silu=self.norm is not None and self.norm.silu,
            float_output=step.target == PIXELS,
        )

    @functools.cached_property
    def outputs(self) -> tuple[str, ...]:
        return (self.step.target,) * self.keeps_target + ((self.norm.target,) if self.norm else ())

    @functools.cached_property
    def out_channels(self) -> int:
        return self.layer.out_channels if self.layer else dict(self.inputs)[self.step.source] // 3

    @functools.cached_property
    def scale(self) -> int:
        return self.layer.scale if self.layer else 1

    @functools.cached_property
    def frame_split(self) -> int:
        return self.layer.frame_split if self.layer else 1

    @functools.cached_property
    def skipped_frames(self) -> int:
        return int(isinstance(self.step, Conv) and self.step.skips_first_frame)

    @functools.cached_property
    def crops(self) -> bool:
        """Whether its output may cover less than its input: no other value has to stay aligned with it."""
        step = self.step
        if not isinstance(step, Conv) or self.carried or step.skips_first_frame:
            return False
        return step.upsample or not step.residual

    @functools.cached_property
    def reach_in_space(self) -> int | None:
        """How many pixels to each side the stage reads, at its output's scale. None for the whole frame."""
        return self.layer.space_taps // 2 if self.layer else None

    @functools.cached_property
    def reach_in_time(self) -> int:
        """How many earlier frames the stage reads."""
        return self.layer.time_taps - 1 if self.layer else 0

    def frames_after(self, frames: int) -> int:
        """How many frames a clip has after this stage, given how many it had before."""
        skipped = min(frames, self.skipped_frames)
        return skipped + (frames - skipped) * self.frame_split

    def origin_of(self, frame: int) -> int:
        """The input frame from which an output frame comes."""
        skipped = min(frame, self.skipped_frames)
        return skipped + (frame - skipped) // self.frame_split

    def read_weights(self, weights: Mapping[str, torch.Tensor], device: torch.device) -> ConvWeights:
        """A convolution's weights as a route's `pack` takes them."""
        assert isinstance(self.step, Conv)
        weight, bias = (weights[f"{self.step.name}.{part}"].to(device) for part in ("weight", "bias"))
        gain = weights[self.norm.key].to(device).float().flatten() if self.norm else torch.empty(0, device=device)
        # Routes divide by a pixel's length, which is its RMS times sqrt(channels).
        return ConvWeights(weight if weight.ndim == 5 else weight.unsqueeze(2), bias.float(), gain * len(gain) ** 0.5)


@dataclass(frozen=True)
class Description:
    """One decoder: its family's name, and its steps at one set of widths."""

    family: str
    latent_channels: int
    steps: tuple[Step, ...]
    pixel_patch: int = 1
    """Each pixel of PIXELS holds a square of this side, as (channel, column, row)."""

    @functools.cached_property
    def weight_shapes(self) -> dict[str, Shape]:
        shapes: dict[str, Shape] = {}
        for step in self.steps:
            if isinstance(step, Conv):
                shapes |= {f"{step.name}.weight": step.weight_shape, f"{step.name}.bias": step.weight_shape[:1]}
            elif isinstance(step, Norm):
                shapes[step.key] = step.gain_shape
        return shapes

    @functools.cached_property
    def stages(self) -> tuple[Stage, ...]:
        pairs = _with_norms_attached(self.steps)
        stages, channels = [], {LATENT: self.latent_channels}
        shared: set[str] = set()  # Values that a history or another frame may hold too.
        for (step, norm), read_later in zip(pairs, _read_after_each(pairs), strict=True):
            written = {step.target, *([norm.target] if norm else [])}
            carried = frozenset(read_later - written)
            keeps_target = step.target in read_later and not (norm and norm.target == step.target)
            residual = step.residual if isinstance(step, Conv) and not step.upsample and step.frame_split == 1 else None
            in_place = residual is not None and residual not in {step.source, *carried, *shared}
            stage = Stage(step, norm, tuple(channels.items()), carried, keeps_target, in_place)
            if carried and stage.scale > 1:
                raise ValueError(f"{sorted(carried)} cannot be carried past an upsampling")
            stages.append(stage)

            shared |= carried if stage.frame_split > 1 else {step.source} if stage.reach_in_time else set()
            shared = shared & carried | (written if stage.skipped_frames else set())
            kept = {name: count for name, count in channels.items() if name in carried}
            channels = kept | dict.fromkeys(stage.outputs, stage.out_channels)
        return tuple(stages)

    @functools.cached_property
    def layers(self) -> tuple[ConvLayer, ...]:
        return tuple(stage.layer for stage in self.stages if stage.layer)

    @functools.cached_property
    def scale(self) -> int:
        """Pixels of the picture to one of the latent, along a side."""
        return math.prod(stage.scale for stage in self.stages) * self.pixel_patch

    def output_shape(self, latent_size: tuple[int, int, int]) -> tuple[int, int, int, int]:
        """(F, H, W, C) for a latent of (T, h, w)."""
        frames, height, width = latent_size
        for stage in self.stages:
            frames = stage.frames_after(frames)
        return frames, height * self.scale, width * self.scale, self.stages[-1].out_channels // self.pixel_patch**2


def _read_after_each(pairs: Sequence[tuple[Conv | Attention, Norm | None]]) -> list[set[str]]:
    read, after_each = {PIXELS}, []
    for step, norm in reversed(pairs):
        after_each.append(read)
        residuals = {step.residual} if isinstance(step, Conv) and step.residual else set()
        read = read - {step.target, norm.target if norm else ""} | {step.source} | residuals
    return after_each[::-1]


def _with_norms_attached(steps: Iterable[Step]) -> list[tuple[Conv | Attention, Norm | None]]:
    pairs: list[tuple[Conv | Attention, Norm | None]] = []
    for step in steps:
        if not isinstance(step, Norm):
            pairs.append((step, None))
            continue
        before, attached = pairs.pop()
        if attached or not isinstance(before, Conv) or before.target != step.source or before.skips_first_frame:
            raise ValueError(f"{step.key} must follow a convolution that writes every frame of {step.source!r}")
        pairs.append((before, step))
    return pairs
