"""One decoder, and what follows from its steps."""

import functools
import math
from dataclasses import dataclass

from ...kernels.conv.layer import ConvLayer
from .recipes import Shape
from .stage import Stage, stages_of
from .steps import Conv, LatentScaling, Step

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

    @functools.cached_property
    def stages(self) -> tuple[Stage, ...]:
        return tuple(stages_of(self.steps, self.latent_channels))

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
        return math.prod(stage.scale for stage in self.stages) * self.pixel_patch

    @functools.cached_property
    def look_ahead(self) -> int:
        """The most of any stage."""
        return max(stage.look_ahead for stage in self.stages)

    def extents(self, latent_size: Extent) -> list[Extent]:
        """The whole clip before each stage, and after the last."""
        extents = [latent_size]
        for stage in self.stages:
            frames, height, width = extents[-1]
            extents.append((stage.frames_after(frames), height * stage.scale, width * stage.scale))
        return extents

    def output_shape(self, latent_size: Extent) -> tuple[int, int, int, int]:
        """(F, H, W, C)."""
        (frames, height, width), patch = self.extents(latent_size)[-1], self.pixel_patch
        return frames, height * patch, width * patch, self.stages[-1].out_channels // patch**2
