"""The stages that are no convolutions: attention, and the standardising of pixels."""

import torch
import torch.nn.functional as F

from ...kernels.conv.attention import attend
from ...kernels.conv.fused_attention import FusedAttention
from ...kernels.layout.frames import zero_padding
from ...kernels.safe_gemm.primitives import opened_on_fault
from ..network.stage import WHOLE_CLIP
from ..network.steps import Standardise
from .memory import plain_empty
from .running_stage import Place, RunningStage, Values


def _safe_attention(*qkv: torch.Tensor) -> torch.Tensor:
    """Without a fused kernel, torch multiplies with cuBLAS, which may be broken."""
    return opened_on_fault(F.scaled_dot_product_attention, qkv, {})


class _Unconvolved(RunningStage):
    def __init__(self, place: Place, fused: FusedAttention | None) -> None:
        super().__init__(place)
        self._fused = fused


class _FrameByFrame(_Unconvolved):
    def _compute(self, arriving: range, frames: list[Values], due: range, origins: list[Values]) -> list[Values]:
        return self._unless_repeated(
            origins,
            lambda index: ((origins[index][self._stage.step.source].serial,),),
            lambda part: self._each_frame(origins[part]),
        )

    def _each_frame(self, origins: list[Values]) -> list[Values]:
        step, made = self._stage.step, [self._new_frame() for _ in origins]
        sources = [values[step.source].tensor.flatten(0, 1) for values in origins]
        outputs = [frame.tensor.flatten(0, 1) for frame in made]
        if self._fused:
            self._fused.attend([source.chunk(3, dim=1) for source in sources], outputs)
        else:
            for source, output, frame in zip(sources, outputs, made, strict=True):
                zero_padding(frame.tensor)
                if isinstance(step, Standardise):
                    output.copy_(F.layer_norm(source, source.shape[1:], eps=step.epsilon))
                else:
                    attend(source.chunk(3, dim=1), output, attention=_safe_attention)
        return [self._carried(values) | {step.target: frame} for values, frame in zip(origins, made, strict=True)]


class _ClipAttention(_Unconvolved):
    """Collects the whole clip in one tensor, where each result then takes the place of its query."""

    _clip: torch.Tensor
    """(3, frames, H, W, C)."""

    def _frames_late(self) -> int:
        return self._end - 1 - self._origins.start

    def _kept(self, frames: list[Values]) -> list[Values]:
        return [self._carried(values) for values in frames]

    def _compute(self, arriving: range, frames: list[Values], due: range, origins: list[Values]) -> list[Values]:
        sources = [values[self._stage.step.source] for values in frames]
        like, channels = sources[0].tensor, self._stage.out_channels
        height, width, _ = like.shape
        if arriving.start == 0:
            self._clip = plain_empty((3, self._end, height, width, channels), like.dtype, like.device)
        for frame, source in zip(range(arriving.start, self._end), sources, strict=False):
            self._clip[:, frame] = source.tensor.unflatten(2, (3, channels)).movedim(2, 0)
        if self._end - 1 in arriving:
            qkv = self._clip.flatten(1, 3).unbind()
            wanted = range(self._origins.start * height * width, self._origins.stop * height * width)
            if self._fused:
                queries = qkv[0][wanted.start : wanted.stop]
                self._fused.attend([(queries, *qkv[1:])], [queries])
            else:
                attend(qkv, qkv[0], wanted, _safe_attention)

        results = []
        for frame, values in zip(due, origins, strict=True):
            output = self._new_frame()
            zero_padding(output.tensor.copy_(self._clip[0, frame]))
            results.append(values | {self._stage.step.target: output})
        if self._is_done:
            del self._clip
        return results


def running_without_layer(place: Place, fused: FusedAttention | None) -> RunningStage:
    return (_ClipAttention if place.stage.look_ahead == WHOLE_CLIP else _FrameByFrame)(place, fused)
