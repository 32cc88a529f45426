"""What the engine runs as one unit, and how a list of steps becomes such units."""

import functools
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from ...kernels.conv.layer import TINY, ConvLayer, ConvWeights
from .recipes import Filters, Weights
from .steps import LATENT, PIXELS, Attention, Conv, FirstFrame, Norm, Operation, Step

WHOLE_CLIP = sys.maxsize


@dataclass(frozen=True)
class Stage:
    """A step, the norm fused into it, and the values that outlive it."""

    step: Operation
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
        step, norm = self.step, self.norm
        if not isinstance(step, Conv):
            return None
        filters, in_channels, time_taps, space_taps, _ = step.filters.shape
        out_channels = filters // (step.frame_split * step.pixel_split**2)
        return ConvLayer(
            in_channels,
            out_channels,
            time_taps,
            space_taps,
            upsample=step.upsample,
            frame_split=step.frame_split,
            keeps_raw=self.keeps_target,
            norm=norm is not None,
            silu=norm is not None and norm.silu,
            float_output=step.target == PIXELS,
            pixel_split=step.pixel_split,
            padding_mode=step.edges.space,
            epsilon=max(TINY, norm.epsilon * out_channels if norm else 0),
            zero_shift=norm is not None and norm.affine.zero_shift,
        )

    @functools.cached_property
    def layers(self) -> dict[Filters, ConvLayer]:
        """Its layer, and then that of the clip's first frame if it has one of its own."""
        step, layer = self.step, self.layer
        if not isinstance(step, Conv) or layer is None:
            return {}
        own = {step.first_frame} if isinstance(step.first_frame, Filters) else set()
        return {step.filters: layer} | dict.fromkeys(own, replace(layer, time_taps=1, frame_split=1))

    @functools.cached_property
    def outputs(self) -> tuple[str, ...]:
        return (self.step.target,) * self.keeps_target + ((self.norm.target,) if self.norm else ())

    @functools.cached_property
    def out_channels(self) -> int:
        if self.layer:
            return self.layer.out_channels
        return dict(self.inputs)[self.step.source] // (3 if isinstance(self.step, Attention) else 1)

    @functools.cached_property
    def scale(self) -> int:
        return self.layer.scale if self.layer else 1

    @functools.cached_property
    def frame_split(self) -> int:
        return self.layer.frame_split if self.layer else 1

    @functools.cached_property
    def first_frame(self) -> FirstFrame | Filters | None:
        return self.step.first_frame if isinstance(self.step, Conv) else None

    @functools.cached_property
    def noise(self) -> str | None:
        return self.step.noise if isinstance(self.step, Conv) else None

    @functools.cached_property
    def skipped_frames(self) -> int:
        """At the clip's start, those that are in no later frame's history."""
        return int(self.first_frame is FirstFrame.PASSES)

    @functools.cached_property
    def crops(self) -> bool:
        """Whether its output may cover less than its input: no other value has to stay aligned with it."""
        step = self.step
        if not isinstance(step, Conv) or self.carried or self.skipped_frames:
            return False
        return step.upsample or not step.residual

    @functools.cached_property
    def reach_in_space(self) -> int | None:
        """How many pixels to each side the stage reads, at its output's scale. None for the whole frame."""
        if self.layer:
            return self.layer.space_taps // 2 * self.layer.pixel_split
        return None if isinstance(self.step, Attention) else 0

    @functools.cached_property
    def look_ahead(self) -> int:
        """How many later frames the stage reads."""
        if isinstance(self.step, Conv):
            return self.step.edges.look_ahead
        return WHOLE_CLIP if isinstance(self.step, Attention) and self.step.whole_clip else 0

    @functools.cached_property
    def reach_in_time(self) -> int:
        """How many earlier frames the stage reads."""
        return self.layer.time_taps - 1 - self.look_ahead if self.layer else self.look_ahead

    def frames_after(self, frames: int) -> int:
        """How many frames a clip has after this stage, given how many it had before."""
        single = min(frames, self.first_frame is not None)
        return single + (frames - single) * self.frame_split

    def origin_of(self, frame: int) -> int:
        """The input frame from which an output frame comes."""
        single = min(frame, self.first_frame is not None)
        return single + (frame - single) // self.frame_split

    def origins_of(self, frames: range) -> range:
        return range(self.origin_of(frames[0]), self.origin_of(frames[-1]) + 1)

    def read_weights(self, filters: Filters, weights: Weights, device: torch.device, dtype: torch.dtype) -> ConvWeights:
        """One of its layers' weights as a route's `pack` takes them."""
        # Folding an upsampling adds weights together, which comes before rounding them.
        dtype = torch.float32 if self.layers[filters].upsample else dtype
        weight, bias = filters.read(weights, dtype)
        affine = bias.new_empty(0, self.out_channels, dtype=torch.float32)
        if self.norm:
            gain, shift = self.norm.affine.read(weights)
            # Routes divide by a pixel's length, which is its RMS times sqrt(channels).
            affine = torch.stack([gain.float() * self.out_channels**0.5, shift.float()])
        return ConvWeights(weight.to(dtype).to(device), bias.float().to(device), affine.to(device))


def stages_of(steps: Iterable[Step], latent_channels: int) -> Iterator[Stage]:
    pairs = _with_norms_attached(steps)
    channels = {LATENT: latent_channels}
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
        yield stage

        has_history = stage.layer and stage.layer.time_taps > 1
        shared |= carried if stage.frame_split > 1 else {step.source} if has_history else set()
        shared = shared & carried | (written if stage.skipped_frames else set())
        kept = {name: count for name, count in channels.items() if name in carried}
        channels = kept | dict.fromkeys(stage.outputs, stage.out_channels)


def _read_after_each(pairs: Sequence[tuple[Operation, Norm | None]]) -> list[set[str]]:
    read, after_each = {PIXELS}, []
    for step, norm in reversed(pairs):
        after_each.append(read)
        residuals = {step.residual} if isinstance(step, Conv) and step.residual else set()
        read = read - {step.target, norm.target if norm else ""} | {step.source} | residuals
    return after_each[::-1]


def _with_norms_attached(steps: Iterable[Step]) -> list[tuple[Operation, Norm | None]]:
    pairs: list[tuple[Operation, Norm | None]] = []
    for step in steps:
        if not isinstance(step, Norm):
            pairs.append((step, None))
            continue
        before, attached = pairs.pop()
        writes_all = isinstance(before, Conv) and before.first_frame is not FirstFrame.PASSES
        if attached or not writes_all or before.target != step.source:
            raise ValueError(f"a norm must follow a convolution that writes every frame of {step.source!r}")
        pairs.append((before, step))
    return pairs
