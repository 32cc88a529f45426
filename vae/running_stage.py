"""One stage on its way through the frames of one tile."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from ..kernels.attention import attend
from ..kernels.conv import ConvOutput, ConvWeights, Route
from ..kernels.frames import zero_padding
from .pool import Frame
from .steps import Conv, Stage

Values = dict[str, Frame]
"""One frame's live values, by name."""


class Region(NamedTuple):
    """A part of a clip, at one stage's scale."""

    frames: range
    rows: range
    columns: range


def _tensors(frames: list[Frame]) -> list[torch.Tensor]:
    return [frame.tensor for frame in frames]


def _enlarge(small: torch.Tensor, large: torch.Tensor) -> None:
    """Channels are repeated until there are four for each of `large`'s, which then spread over a 2x2 square."""
    height, width, channels = large.shape
    step = small.shape[2] // channels
    strides = (small.stride(0), step // 2, small.stride(1), step // 4, step)
    zero_padding(large)
    squares = large.view(height // 2, 2, width // 2, 2, channels)
    squares.copy_(small.as_strided(squares.shape, strides))


class RunningStage:
    def __init__(
        self,
        stage: Stage,
        route: Route,
        packed: ConvWeights | None,
        incoming: Region,
        outgoing: Region,
        new_frame: Callable[[], Frame],
    ) -> None:
        self._stage, self._route, self._packed, self._new_frame = stage, route, packed, new_frame
        self._frames_to_come, self._wanted = incoming.frames, outgoing.frames
        self._corner = (
            outgoing.rows.start // stage.scale - incoming.rows.start,
            outgoing.columns.start // stage.scale - incoming.columns.start,
        )
        self._history: list[Frame] = []

    def __call__(self, frames: list[Values]) -> list[Values]:
        """Takes the next frames of `incoming`, and returns the frames of `outgoing` that they complete."""
        stage, step = self._stage, self._stage.step
        position, self._frames_to_come = self._frames_to_come.start, self._frames_to_come[len(frames) :]
        if not isinstance(step, Conv):
            return [self._attend(values) for values in frames]

        skipped = max(0, stage.skipped_frames - position)
        results = [self._carried(values) | {step.target: values[step.source]} for values in frames[:skipped]]
        only_history = max(0, stage.origin_of(self._wanted.start) - position)
        self._remember([values[step.source] for values in frames[skipped:only_history]])
        if computed := frames[max(skipped, only_history) :]:
            results += self._convolve(step, computed)
        if not self._frames_to_come:
            self._history = []
        # A frame that splits may give more than is wanted, at either end.
        first = stage.frames_after(position + only_history)
        return results[max(0, self._wanted.start - first) : self._wanted.stop - first]

    def _carried(self, values: Values) -> Values:
        return {name: values[name] for name in self._stage.carried}

    def _remember(self, sources: list[Frame]) -> None:
        if reach := self._stage.reach_in_time:
            self._history = (self._history + sources)[-reach:]

    def _attend(self, values: Values) -> Values:
        step, output = self._stage.step, self._new_frame()
        attend(values[step.source].tensor, output.tensor)
        return self._carried(values) | {step.target: output}

    def _residual(self, step: Conv, frame: Frame) -> Frame:
        if not step.upsample:
            return frame
        enlarged = self._new_frame()
        _enlarge(frame.tensor[self._corner[0] :, self._corner[1] :], enlarged.tensor)
        return enlarged

    def _convolve(self, step: Conv, frames: list[Values]) -> list[Values]:
        stage = self._stage
        assert stage.layer is not None
        assert self._packed is not None
        sources = [values[step.source] for values in frames]
        origins = [values for values in frames for _ in range(step.frame_split)]
        residuals = [self._residual(step, values[step.residual]) for values in origins] if step.residual else []
        outputs = [residuals] if stage.overwrites_residual or (residuals and step.upsample) else []
        outputs += ([self._new_frame() for _ in origins] for _ in stage.outputs[len(outputs) :])

        output = ConvOutput(_tensors(outputs[0]) * stage.keeps_target, _tensors(outputs[-1]) * stage.layer.norm)
        tensors = _tensors(self._history), _tensors(sources), _tensors(residuals)
        self._route.convolve(stage.layer, self._packed, *tensors, output, self._corner)
        self._remember(sources)
        return [
            self._carried(values) | dict(zip(stage.outputs, written, strict=True))
            for values, *written in zip(origins, *outputs, strict=True)
        ]
