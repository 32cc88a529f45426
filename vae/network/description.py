"""One decoder or encoder, and what follows from its steps."""

import functools
import math
from dataclasses import dataclass

from ...kernels.conv.layer import ConvLayer
from .direction import DECODE, ENCODE, Direction
from .recipes import Shape
from .stage import WHOLE_CLIP, Stage, stages_of
from .steps import PIXELS, Conv, LatentScaling, Mosaic, Statistics, Step

Extent = tuple[int, int, int]
"""Frames, height and width."""


@dataclass(frozen=True, eq=False)
class Description:
    """A family's name, and its steps at one set of widths."""

    family: str
    latent_channels: int
    steps: tuple[Step, ...]
    pixel_patch: int = 1
    """Each pixel of PIXELS holds a square of this side, as (channel, column, row)."""
    latent_scaling: LatentScaling | None = None
    frame_rate: int = 24
    """Of the models that use it, or most of them."""
    statistics: Statistics | str | None = None
    """What its samplers take out of its latents, outside the VAE. Or the models that share it and disagree on that."""
    pixel_taps: int = 1
    """In an encoder without patches, each pixel of PIXELS holds the square of this side around it."""
    pixel_statistics: Statistics | None = None
    """Of pixels in 0..1, for an encoder that does not take them in -1..1."""
    latent_gain: float = 1
    """ComfyUI's latent is the network's times this."""
    images_only: bool = False
    """Its latents have no axis of time."""
    mosaic: Mosaic | None = None
    narrowest_frame_pairs: int = 0
    """In channels. Before that width, two frames at a time would take more memory than ComfyUI does."""
    narrowest_squares: float = math.inf
    """In channels. From that width, Winograd's squares are worth their memory and their wider halos."""

    @functools.cached_property
    def direction(self) -> Direction:
        return ENCODE if self.steps[0].source == PIXELS else DECODE

    @property
    def encodes(self) -> bool:
        return self.direction is ENCODE

    @functools.cached_property
    def stages(self) -> tuple[Stage, ...]:
        return tuple(stages_of(self.steps, reuses_frames=self.encodes))

    @functools.cached_property
    def weight_shapes(self) -> dict[str, Shape]:
        shapes: dict[str, Shape] = {}
        if scaling := self.latent_scaling:
            shapes |= dict.fromkeys((scaling.deviation_key, scaling.mean_key), (self.latent_channels,))
        for stage in self.stages:
            for filters in stage.layers:
                shapes |= filters.stored
            if stage.noise:
                shapes[stage.noise] = (stage.out_channels, 1, 1)
            if stage.norm:
                shapes |= stage.norm.affine.stored
        return shapes

    @functools.cached_property
    def layers(self) -> tuple[ConvLayer, ...]:
        return tuple(layer for stage in self.stages for layer in stage.layers.values())

    @functools.cached_property
    def norm_readers(self) -> dict[int, int]:
        """For each plain convolution that alone reads a norm's result, the stage that has this norm."""
        readers: dict[int, int] = {}
        unread: dict[str, int] = {}
        for index, stage in enumerate(self.stages):
            step = stage.step
            if isinstance(step, Conv) and step.residual:
                unread.pop(step.residual, None)
            writer = unread.pop(step.source, None)
            if writer is not None and stage.layer and not stage.first_frame and step.source not in stage.carried:
                readers[index] = writer
            unread.pop(step.target, None)
            if stage.norm:
                unread[stage.norm.target] = index
        return readers

    @functools.cached_property
    def scale(self) -> int:
        """Pixels of the picture to one of the latent, along a side."""
        return math.prod(stage.scale * stage.stride for stage in self.stages) * self.pixel_patch

    @functools.cached_property
    def frame_scale(self) -> int:
        """Frames of the clip to one of the latent, after the first."""
        return math.prod(stage.frame_split * stage.time_stride for stage in self.stages)

    @property
    def frame_rule(self) -> tuple[int, int]:
        """An encoder takes a * n + b frames; these are a and b."""
        if mosaic := self.mosaic:
            return mosaic.part_frames, mosaic.part_frames - mosaic.dropped_latents * self.frame_scale
        return self.frame_scale, 1

    @functools.cached_property
    def input_channels(self) -> int:
        [(_, channels)] = self.stages[0].inputs
        return channels

    @property
    def image_channels(self) -> int:
        channels = self.input_channels if self.encodes else self.stages[-1].out_channels
        return channels // (self.pixel_patch * self.pixel_taps) ** 2

    @property
    def output_patch(self) -> int:
        return 1 if self.encodes else self.pixel_patch

    @functools.cached_property
    def look_ahead(self) -> int:
        """The most of any stage."""
        return max(stage.look_ahead for stage in self.stages)

    @property
    def grows_with_the_clip(self) -> bool:
        """Whether the least memory that it takes does."""
        return self.look_ahead == WHOLE_CLIP

    @functools.cached_property
    def frames_are_independent(self) -> bool:
        """Then a batch of stills can go through it as one clip."""
        mixes = (stage.reach_in_time or stage.look_ahead or stage.first_frame for stage in self.stages)
        return self.frame_scale == 1 and not any(mixes)

    @functools.cached_property
    def has_group_norms(self) -> bool:
        return any(stage.norm_groups for stage in self.stages)

    @functools.cached_property
    def pair_starts(self) -> tuple[int, ...]:
        """For each stage, 1 if pairs of its input frames start at odd ones, or else 0.

        The clip's first frame stands alone. From there on, the pairs that leave one stage are pairs to the next.
        """
        starts = [1]
        for stage in self.stages[:-1]:
            # Any frame but the first would do.
            follows = stage.frames_after(2 + (starts[-1] - stage.look_ahead) % 2) % 2
            starts.append(1 if stage.time_stride > 1 or stage.look_ahead == WHOLE_CLIP else follows)
        return tuple(starts)

    @functools.cached_property
    def first_frame_passes(self) -> bool:
        """Whether a clip's first frame goes past the stages that split frames."""
        return any(stage.skipped_frames for stage in self.stages)

    def starts_level(self, index: int) -> bool:
        """Whether a stage is the first at its size in an encoder. It gathers frames, since smaller ones fill less."""
        return self.stages[index - 1].is_strided if index else self.encodes

    def extents(self, input_size: Extent) -> tuple[Extent, ...]:
        """The whole clip before each stage, and after the last."""
        return _extents(self, input_size)

    def picture_size(self, input_size: Extent) -> Extent:
        frames, height, width = input_size if self.encodes else self.extents(input_size)[-1]
        return frames, height * self.pixel_patch, width * self.pixel_patch

    def output_shape(self, input_size: Extent) -> tuple[int, int, int, int]:
        """(F, H, W, C)."""
        (frames, height, width), patch = self.extents(input_size)[-1], self.output_patch
        return frames, height * patch, width * patch, self.stages[-1].out_channels // patch**2


# A job asks several times before its first kernel, which shows in a still image's time.
@functools.lru_cache(maxsize=8)
def _extents(description: Description, input_size: Extent) -> tuple[Extent, ...]:
    extents = [input_size]
    for stage in description.stages:
        frames, *sides = extents[-1]
        height, width = (side * stage.scale // stage.stride for side in sides)
        extents.append((stage.frames_after(frames), height, width))
    return tuple(extents)
