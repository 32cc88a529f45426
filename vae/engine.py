"""Runs any family's stages over one clip, a few frames at a time."""

from collections.abc import Generator, Sequence

import torch

from ..kernels.attention import attend
from ..kernels.conv import ConvWeights, Route
from ..kernels.tensors import without_autocast
from .plan import Plan, even_chunk
from .steps import LATENT, PIXELS, Conv, Stage

Values = dict[str, torch.Tensor]
"""One frame's live values, by name."""


class _RunningStage:
    """A stage part-way through a clip."""

    def __init__(self, stage: Stage, route: Route, packed: ConvWeights | None, clip_length: int) -> None:
        self._stage, self._route, self._packed = stage, route, packed
        self._frames_to_come = clip_length
        self._at_start = True
        self._history: list[torch.Tensor] = []

    def __call__(self, frames: list[Values]) -> list[Values]:
        step = self._stage.step
        at_start, self._at_start = self._at_start, False
        self._frames_to_come -= len(frames)
        if not isinstance(step, Conv):
            return [self._carried(values) | {step.target: attend(values[step.source])} for values in frames]
        if at_start and step.skips_first_frame:
            first = self._carried(frames[0]) | {step.target: frames[0][step.source]}
            return [first, *self._convolve(step, frames[1:])] if len(frames) > 1 else [first]
        return self._convolve(step, frames)

    def _carried(self, values: Values) -> Values:
        return {name: values[name] for name in self._stage.carried}

    def _convolve(self, step: Conv, frames: list[Values]) -> list[Values]:
        stage = self._stage
        assert stage.layer is not None
        assert self._packed is not None
        sources = [values[step.source] for values in frames]
        origins = [values for values in frames for _ in range(step.frame_split)]
        residuals = [values[step.residual] for values in origins] if step.residual else []
        output = self._route.convolve(stage.layer, self._packed, self._history, sources, residuals)

        kept = stage.reach_in_time if self._frames_to_come else 0
        self._history = (self._history + sources)[-kept:] if kept else []

        results = [self._carried(values) for values in origins]
        for name, written in ((step.target, output.raw), (stage.norm.target if stage.norm else "", output.normed)):
            for values, frame in zip(results, written, strict=False):
                values[name] = frame
        return results


def _latent_frames(latent: torch.Tensor, route: Route) -> list[Values]:
    frames = latent.permute(1, 2, 3, 0).to(route.dtype).contiguous()
    if frames.device.type == "cpu" and route.device.type == "cuda":
        # A copy from pageable memory would wait for all the work that is queued.
        frames = frames.pin_memory().to(route.device, non_blocking=True)
    return [{LATENT: frame} for frame in frames.to(route.device)]


def run_clip(
    stages: Sequence[Stage], packed: Sequence[ConvWeights | None], route: Route, plan: Plan, latent: torch.Tensor
) -> Generator[torch.Tensor, None, None]:
    """Decode a (C, T, h, w) latent. Yields (f, H, W, C) fp32 chunks in about -1..1, queued on the route's device.

    It goes depth first: a chunk reaches the last stage before the next one starts, so memory does not grow with T.
    """
    running = [
        _RunningStage(stage, route, weights, length)
        for stage, weights, length in zip(stages, packed, plan.clip_lengths, strict=True)
    ]
    for latent_chunk in latent.split(even_chunk(latent.shape[1], plan.chunk_lengths[0]), dim=1):
        waiting = [(0, _latent_frames(latent_chunk, route))]
        while waiting:
            first_stage, frames = waiting.pop()
            with without_autocast(route.device):
                for index in range(first_stage, len(running)):
                    length = even_chunk(len(frames), plan.chunk_lengths[index])
                    if length < len(frames):
                        waiting.append((index, frames[length:]))
                        del frames[length:]
                    frames = running[index](frames)
            yield torch.stack([values[PIXELS] for values in frames])
