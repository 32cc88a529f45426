"""What the engine runs as one unit, and how a list of steps becomes such units."""

import functools
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from ...kernels.conv.layer import TINY, ConvLayer, ConvWeights
from ...kernels.layout.frames import ceil_div
from .recipes import Filters, Weights
from .steps import Attention, Conv, FirstFrame, Norm, Operation, Shortcut, Step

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
    is_last: bool
    reuses_frames: bool
    """Where all that it reads is as for the frame before, it hands on that frame's outputs again."""
    square_start: int | None = None
    """If it computes Winograd's squares, a row and column of the picture at which one starts. A Program sets it."""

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
            float_output=self.is_last and not step.residual,
            pixel_split=step.pixel_split,
            padding_mode=step.edges.space,
            epsilon=max(TINY, norm.epsilon * (1 if norm.groups else out_channels) if norm else 0),
            zero_shift=norm is not None and norm.affine.zero_shift,
            stride=step.stride,
            time_stride=step.time_stride,
            pads_in_front=step.edges.pads_in_front,
            norm_groups=self.norm_groups,
            near_taps=step.near_taps,
        )

    @functools.cached_property
    def layers(self) -> dict[Filters, ConvLayer]:
        """Its own layer comes first. Its shortcut is one too, and so are any filters for the clip's first frame."""
        step, layer = self.step, self.layer
        if not isinstance(step, Conv) or layer is None:
            return {}
        layers = _with_first_frame(step, layer)
        if shortcut := step.shortcut:
            _, channels_in, time_taps, side, _ = shortcut.filters.shape
            own = ConvLayer(channels_in, layer.out_channels, time_taps, side, pixel_split=step.pixel_split)
            own = replace(own, stride=step.stride, time_stride=step.time_stride, near_taps=step.near_taps)
            layers |= _with_first_frame(shortcut, own)
        return layers

    @functools.cached_property
    def norm_groups(self) -> int:
        """With any, its norm needs sums over whole frames."""
        return self.norm.groups if self.norm else 0

    @functools.cached_property
    def history_lengths(self) -> dict[str, int]:
        """For each value that it convolves, how many earlier frames it keeps."""
        step = self.step
        if not isinstance(step, Conv):
            return {}
        readers = {step.source: step.filters} | ({step.residual or "": step.shortcut.filters} if step.shortcut else {})
        return {name: self.layers[filters].time_taps - 1 for name, filters in readers.items()}

    @functools.cached_property
    def float_output(self) -> bool:
        """Whether it writes dense fp32, and not frames in the kernels' layout."""
        return self.layer is not None and self.layer.float_output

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
    def stride(self) -> int:
        return self.layer.stride if self.layer else 1

    @functools.cached_property
    def time_stride(self) -> int:
        return self.layer.time_stride if self.layer else 1

    @property
    def is_strided(self) -> bool:
        return self.layer is not None and self.layer.is_strided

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
        return step.upsample or self.is_strided or step.shortcut is not None or not step.residual

    @functools.cached_property
    def reach_in_space(self) -> int | None:
        """How many pixels to each side the stage reads, at its output's scale, if it has no stride. None for all."""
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
        return ceil_div(single + (frames - single) * self.frame_split, self.time_stride)

    def origin_of(self, frame: int) -> int:
        """The input frame from which an output frame comes."""
        single = min(frame, self.first_frame is not None)
        return (single + (frame - single) // self.frame_split) * self.time_stride

    def origins_of(self, frames: range) -> range:
        return range(self.origin_of(frames[0]), self.origin_of(frames[-1]) + 1)

    def read_weights(self, filters: Filters, weights: Weights, device: torch.device, dtype: torch.dtype) -> ConvWeights:
        """One of its layers' weights as a route's `pack` takes them."""
        # Folding an upsampling adds weights together, which comes before rounding them.
        dtype = torch.float32 if self.layers[filters].upsample else dtype
        weight, bias = filters.read(weights, dtype)
        affine = bias.new_empty(0, self.out_channels, dtype=torch.float32)
        if self.norm and self.layers[filters].norm:
            gain, shift = self.norm.affine.read(weights)
            # Routes divide by a pixel's length, which is its RMS times sqrt(channels).
            affine = torch.stack([gain.float() * (1 if self.norm_groups else self.out_channels**0.5), shift.float()])
        return ConvWeights(weight.to(dtype).to(device), bias.float().to(device), affine.to(device))


def _with_first_frame(reader: Conv | Shortcut, layer: ConvLayer) -> dict[Filters, ConvLayer]:
    own = {reader.first_frame} if isinstance(reader.first_frame, Filters) else set()
    return {reader.filters: layer} | dict.fromkeys(own, replace(layer, time_taps=1, frame_split=1, time_stride=1))


def stages_of(steps: Sequence[Step], reuses_frames: bool) -> Iterator[Stage]:
    pairs, first = _with_norms_attached(steps), steps[0]
    assert isinstance(first, Conv)
    channels = {first.source: first.filters.shape[1]}
    shared: set[str] = set()  # Values that a history or another frame may hold too.
    for (step, norm), read_later in zip(pairs, _read_after_each(pairs), strict=True):
        written = {step.target, *([norm.target] if norm else [])}
        carried = frozenset(read_later - written)
        keeps_target = step.target in read_later and not (norm and norm.target == step.target)
        keeps_size = isinstance(step, Conv) and not (step.upsample or step.shortcut) and step.frame_split == 1
        residual = step.residual if isinstance(step, Conv) and keeps_size else None
        # A frame that is handed on twice must stay as it is.
        in_place = residual is not None and residual not in {step.source, *carried, *shared} and not reuses_frames
        stage = Stage(
            step, norm, tuple(channels.items()), carried, keeps_target, in_place, step is steps[-1], reuses_frames
        )
        if carried and (stage.scale > 1 or stage.is_strided):
            raise ValueError(f"{sorted(carried)} cannot be carried past a change of size")
        yield stage

        has_history = stage.layer and stage.layer.time_taps > 1
        shared |= carried if stage.frame_split > 1 else {step.source} if has_history else set()
        shared = shared & carried | (written if stage.skipped_frames else set())
        kept = {name: count for name, count in channels.items() if name in carried}
        channels = kept | dict.fromkeys(stage.outputs, stage.out_channels)


def _read_after_each(pairs: Sequence[tuple[Operation, Norm | None]]) -> list[set[str]]:
    read, after_each = {pairs[-1][0].target}, []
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
        if step.groups and isinstance(before, Conv) and before.frame_split > 1:
            raise ValueError("a GroupNorm cannot follow a convolution that splits frames")
        pairs.append((before, step))
    return pairs
