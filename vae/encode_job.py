"""A job that turns frames into a latent."""

import functools
import math
from collections.abc import Callable, Sequence

import torch

from .engine.copy_out import FinishedPart
from .engine.engine import Source
from .engine.memory import plain_empty
from .engine.model import Model
from .engine.pixel_frames import Clip, PixelFrames, Scaling
from .job import Job, Progress
from .latent import check_attention_size, check_format_is_known, statistics_of
from .network.description import Description
from .options import Options
from .pixels import FittedClip, JoinedStills, check_finite_pixels


class EncodeJob(Job):
    def __init__(self, model: Model, clips: Sequence[Clip], options: Options, unit_range: bool = True) -> None:
        """The clips have one shape. Floating-point pixels are in 0..1, or without `unit_range` in -1..1."""
        options.check()
        check_format_is_known(model.description, options.latent_format)
        self._fitted, self._unit_range = [FittedClip(clip, model.description) for clip in clips], unit_range
        own = self._engine_clips(model.description)
        (frames, height, width, _), patch = own[0].shape, model.description.pixel_patch
        size = frames, height // patch, width // patch
        check_attention_size(model.description, size)
        super().__init__(model, (len(own), *size), options)
        self._clips: Sequence[Clip] = [JoinedStills(own)] if self._joins_stills else own

    def _engine_clips(self, description: Description) -> Sequence[Clip]:
        return self._fitted

    def tell_losses(self, say: Callable[[str], None]) -> None:
        """One line each for dropped frames, a crop and dropped alpha."""
        self._fitted[0].tell_losses(say)

    def latent(
        self, output_device: torch.device, dtype: torch.dtype = torch.float32, progress: Progress | None = None
    ) -> torch.Tensor:
        """The whole result: (B, C, T, h, w), or (B * T, C, h, w) from a VAE for images."""
        items, frames, *size, channels = self.shape
        if self._model.description.images_only:
            latent = plain_empty((items * frames, channels, *size), dtype, output_device)
            self.fill(latent.unflatten(0, (items, frames)).movedim(2, -1), progress)
        else:
            latent = plain_empty((items, channels, frames, *size), dtype, output_device)
            self.fill(latent.movedim(1, -1), progress)
        return latent

    def _source_of(self, item: int) -> Callable[[], Source]:
        arguments = self._clips[item], self._model.description, self.route, self.plan.sections[0], self._scaling
        _ = self._statistics  # Uploading them later would wait for all the work that is queued.
        return functools.partial(PixelFrames, *arguments)

    @functools.cached_property
    def _scaling(self) -> Scaling:
        if (statistics := self._model.description.pixel_statistics) is None:
            return (2, -1) if self._unit_range else (1, 0)
        mean, deviation = torch.tensor([statistics.mean, statistics.deviation], device=self.route.device).float()
        gain, shift = (1, 0) if self._unit_range else (0.5, 0.5)
        return gain / deviation, (shift - mean) / deviation

    @functools.cached_property
    def _statistics(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """The means and deviations to take out: the VAE's own, then the format's."""
        description, weights, device = self._model.description, self._model.weights, self.route.device
        pairs = []
        if scaling := description.latent_scaling:
            mean, deviation = (weights[key].float().to(device) for key in (scaling.mean_key, scaling.deviation_key))
            pairs.append((mean, deviation))
        if statistics := statistics_of(description, self._options.latent_format, device):
            pairs.append(statistics)
        return pairs

    def _convert(self, result: torch.Tensor) -> None:
        if (gain := self._model.description.latent_gain) != 1:
            result.mul_(gain)
        for mean, deviation in self._statistics:
            result.sub_(mean).div_(deviation)

    def _frames_done(self, finished: FinishedPart | None, queued_frames: float) -> int:
        # Most of the work comes long before its result, so it counts once it is queued.
        items, frames = self._clips_and_frames
        if finished and (finished.item, finished.part.whole_frames) == (items - 1, self._frames_wanted(items - 1)):
            return self.frame_count
        return min(self.frame_count - 1, math.floor(self.frame_count * queued_frames / (items * frames)))

    def _check_input(self) -> None:
        check_finite_pixels(self._fitted)

    def _overflow_advice(self) -> str:
        return "Check that the pixels lie in 0..1, and check the VAE file."
