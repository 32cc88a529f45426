"""Trains for a given time, and leaves the VAE with the weights that drew the demo clip best."""

import math
import random
import time
from typing import Any

import torch

from . import scenes, whole_clip
from .optimiser import Optimiser
from .step import BatchShape, Step, autocast, signed

_SHORT = BatchShape(8, 9, 64, 64)
_LONG = BatchShape(2, 21, 96, 96)
# In a crop every pixel is near some padding, in space or time. Only this shape teaches what lies far from it.
_WHOLE = BatchShape(1, scenes.FRAMES, scenes.HEIGHT, scenes.WIDTH)

_PEAK_LEARNING_RATE = 6e-4
_CHECKS = 20
_DIVERGED_DECIBELS = 8


def psnr(clip: torch.Tensor, reconstruction: torch.Tensor) -> float:
    """In decibels, for pixels from -1 to 1."""
    return 10 * torch.log10(4 / (reconstruction.clamp(-1, 1) - clip).square().mean()).item()


def _schedule(progress: float) -> float:
    """Warms up, holds, then falls to zero."""
    return min(progress / 0.03, 1, (1 - progress) / 0.8)


def _shape_of_step(number: int, progress: float) -> BatchShape:
    # The whole clip costs about ten other steps, so it is rare until the end.
    if number % (32 if progress < 0.85 else 4) == 0:
        return _WHOLE
    return _LONG if number % 3 == 0 else _SHORT


class Trainer:
    def __init__(self, vae: Any, demo: torch.Tensor, others: list[torch.Tensor], chance: random.Random) -> None:
        self._vae, self._demo, self._others, self._chance = vae, demo, others, chance
        self._optimiser = Optimiser(vae)
        self._steps = {shape: Step(vae, self._optimiser, shape, demo.device) for shape in (_SHORT, _LONG, _WHOLE)}
        self._peak_learning_rate = _PEAK_LEARNING_RATE
        self._best_psnr, self._best_weights = -math.inf, self._copy_of_weights()

    def capture_graphs(self) -> None:
        stream = torch.cuda.Stream()
        torch.cuda.synchronize()
        # This block also restores the current stream, which a failed capture does not.
        with torch.cuda.stream(stream):
            # The learning rate is still zero. These runs choose cuDNN's kernels and create the optimiser's state.
            for shape in [*self._steps] * 2:
                self._take_step(shape)
            try:
                for step in self._steps.values():
                    step.capture(stream)
            except RuntimeError as error:
                print(f"Training without a CUDA graph: {error}", flush=True)
        torch.cuda.synchronize()

    def train(self, seconds: float) -> None:
        start, number, next_check = time.monotonic(), 0, 1 / _CHECKS
        while (progress := (time.monotonic() - start) / seconds) < 1:
            number += 1
            self._optimiser.learning_rate.fill_(self._peak_learning_rate * _schedule(progress))
            loss = self._take_step(_shape_of_step(number, progress))
            if progress >= next_check or not math.isfinite(loss):
                next_check = progress + 1 / _CHECKS
                print(f"{progress * seconds:5.0f} s, step {number}: loss {loss:.4f}, {self._check()}", flush=True)
        print(f"Finished after {number} steps: {self._check()}", flush=True)
        self._vae.load_state_dict(self._best_weights)

    def _take_step(self, shape: BatchShape) -> float:
        """Every other clip of a batch is the demo, starting with the first."""
        clips = [self._chance.choice(self._others) if slot % 2 else self._demo for slot in range(shape.clips)]
        return self._steps[shape](clips, self._chance)

    @torch.no_grad()
    def _check(self) -> str:
        """Keeps the weights if they are the best so far, and goes back to the best if they have diverged."""
        clip = signed(self._demo[None])
        with autocast(clip.device):
            latent, _ = whole_clip.encode(self._vae, clip)
            score = psnr(clip, whole_clip.decode(self._vae, latent))
        summary = f"demo clip {score:.2f} dB, latent deviation {latent.std():.2f}"
        if score > self._best_psnr:
            self._best_psnr, self._best_weights = score, self._copy_of_weights()
        elif math.isnan(score) or score < self._best_psnr - _DIVERGED_DECIBELS:
            self._vae.load_state_dict(self._best_weights)
            self._optimiser.forget()
            self._peak_learning_rate /= 2
            return f"{summary}. Diverged: back to the best weights, at half the learning rate"
        return summary

    def _copy_of_weights(self) -> dict[str, torch.Tensor]:
        return {key: weight.clone() for key, weight in self._vae.state_dict().items()}
