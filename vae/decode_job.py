"""A job that turns a latent into frames."""

from collections.abc import Callable
from typing import Any

import torch

from .engine.copy_out import FinishedPart
from .engine.engine import Source
from .engine.host_frames import HostFrames
from .engine.model import Model
from .engine.noise import scaled_latent
from .job import Job
from .latent import check_format_is_known, checked_latent, statistics_of
from .network.steps import LATENT
from .options import Options


class DecodeJob(Job):
    def __init__(self, model: Model, latent: Any, options: Options, unit_range: bool = True) -> None:
        """Pixels are clamped to 0..1, or without `unit_range` left as the network gives them, in about -1..1."""
        options.check()
        check_format_is_known(model.description, options.latent_format)
        self._latent, self._unit_range = checked_latent(latent, model.description), unit_range
        items, _, frames, height, width = self._latent.shape
        super().__init__(model, (items, frames, height, width), options)

    def _source_of(self, item: int) -> Callable[[], Source]:
        clips, description = (
            self._latent.transpose(0, 2) if self._joins_stills else self._latent,
            self._model.description,
        )
        frames = clips[item].permute(1, 2, 3, 0)
        if statistics := statistics_of(description, self._options.latent_format, frames.device):
            mean, deviation = statistics
            frames = frames * deviation + mean
        if description.latent_gain != 1:
            frames = frames.float() / description.latent_gain
        if scaling := description.latent_scaling:
            frames = scaled_latent(frames, scaling, self._model.weights, self._options.seed)
        if self.plan.sheds_weights:
            # Frame by frame, it would wait for the copy engine behind all the weights, and the card with it.
            frames = frames.to(self.route.device, self.route.dtype)
        return lambda: HostFrames({LATENT: frames}, range(len(frames)))

    def _convert(self, result: torch.Tensor) -> None:
        if self._unit_range:
            torch.add(0.5, result, alpha=0.5, out=result).clamp_(0, 1)

    def _frames_done(self, finished: FinishedPart | None, queued_frames: float) -> int:
        return finished.item * self._clips_and_frames[1] + finished.part.progress if finished else 0

    def _overflow_advice(self) -> str:
        return (
            f"The latent's values reach {self._latent.abs().max():.3g}, where about 10 is usual. "
            "Check the sampler and the VAE file."
        )
