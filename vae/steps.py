"""The language in which a VAE family describes its decoder.

A decoder is a list of steps. Each reads and writes named values, one (H, W, C) tensor for each frame. The first step
finds the latent in LATENT; the last writes PIXELS, in about -1..1.
"""

import functools
from collections.abc import Iterable, Mapping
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
    carried: frozenset[str]
    """Values from earlier stages that later ones still read."""
    keeps_target: bool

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

    @property
    def reach_in_time(self) -> int:
        """How many earlier frames the stage reads."""
        return self.layer.time_taps - 1 if self.layer else 0

    def frames_after(self, frames: int) -> int:
        """How many frames a clip has after this stage, given how many it had before."""
        if not isinstance(self.step, Conv):
            return frames
        skipped = int(self.step.skips_first_frame)
        return skipped + (frames - skipped) * self.step.frame_split

    def read_weights(self, weights: Mapping[str, torch.Tensor], device: torch.device) -> ConvWeights:
        """A convolution's weights in fp32, as a route's `pack` takes them."""
        assert isinstance(self.step, Conv)
        weight, bias = (weights[f"{self.step.name}.{part}"].to(device).float() for part in ("weight", "bias"))
        gain = weights[self.norm.key].to(device).float().flatten() if self.norm else bias.new_empty(0)
        # Routes divide by a pixel's length, which is its RMS times sqrt(channels).
        return ConvWeights(weight if weight.ndim == 5 else weight.unsqueeze(2), bias, gain * len(gain) ** 0.5)


@dataclass(frozen=True)
class Description:
    """One decoder: its family's name, and its steps at one set of widths."""

    family: str
    latent_channels: int
    steps: tuple[Step, ...]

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
        stages: list[Stage] = []
        needed = {PIXELS}
        for step, norm in reversed(_with_norms_attached(self.steps)):
            if norm:
                needed.discard(norm.target)
            stages.append(Stage(step, norm, frozenset(needed - {step.target}), keeps_target=step.target in needed))
            needed.discard(step.target)
            needed.add(step.source)
            if isinstance(step, Conv) and step.residual:
                needed.add(step.residual)
        return tuple(reversed(stages))

    @functools.cached_property
    def layers(self) -> tuple[ConvLayer, ...]:
        return tuple(stage.layer for stage in self.stages if stage.layer)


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
