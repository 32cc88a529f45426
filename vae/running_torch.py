"""The stages that torch computes on every route."""

import torch
import torch.nn.functional as F

from ..kernels.attention import attend
from ..kernels.frames import zero_padding
from .memory import plain_empty
from .pool import Frame
from .running_stage import Place, RunningStage, Values
from .stage import WHOLE_CLIP
from .steps import Standardise


class _FrameByFrame(RunningStage):
    def _compute(self, arriving: range, sources: list[Frame], due: range, origins: list[Values]) -> list[Values]:
        step, results = self._stage.step, []
        for source, values in zip(sources, origins, strict=True):
            output = self._new_frame()
            zero_padding(output.tensor)
            if isinstance(step, Standardise):
                output.tensor.copy_(F.layer_norm(source.tensor, source.tensor.shape[2:], eps=step.epsilon))
            else:
                attend(source.tensor.flatten(0, 1), output.tensor.flatten(0, 1))
            results.append(self._carried(values) | {step.target: output})
        return results


class _ClipAttention(RunningStage):
    """Collects the whole clip in one tensor, where each result then takes the place of its query."""

    _clip: torch.Tensor

    def _frames_late(self) -> int:
        return self._end - 1 - self._origins.start

    def _kept(self, values: Values) -> Values:
        return self._carried(values)

    def _compute(self, arriving: range, sources: list[Frame], due: range, origins: list[Values]) -> list[Values]:
        channels, like = self._stage.out_channels, sources[0].tensor
        if arriving.start == 0:
            self._clip = plain_empty((self._end, *like.shape), like.dtype, like.device)
        for place, source in zip(self._clip[arriving.start :], sources, strict=False):
            place.copy_(source.tensor)
        if self._end - 1 in arriving:
            pixels, to_a_frame = self._clip.flatten(0, 2), like.shape[0] * like.shape[1]
            attend(
                pixels, pixels[:, :channels], range(self._origins.start * to_a_frame, self._origins.stop * to_a_frame)
            )

        results = []
        for frame, values in zip(due, origins, strict=True):
            output = self._new_frame()
            zero_padding(output.tensor.copy_(self._clip[frame, ..., :channels]))
            results.append(values | {self._stage.step.target: output})
        if self._is_done:
            del self._clip
        return results


def running_in_torch(place: Place) -> RunningStage:
    return _ClipAttention(place) if place.stage.look_ahead == WHOLE_CLIP else _FrameByFrame(place)
