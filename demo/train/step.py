"""One training step on batches of one shape, replayed as a CUDA graph where that works."""

import random
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ...vae.families import wan21
from . import whole_clip
from .optimiser import Optimiser

_KL_WEIGHT = 1e-3


class BatchShape(NamedTuple):
    clips: int
    frames: int
    height: int
    width: int


def signed(pixels: torch.Tensor) -> torch.Tensor:
    """uint8 pixels in the VAE's range, -1 to 1."""
    return pixels / 127.5 - 1


def autocast(device: torch.device) -> torch.autocast:
    # The cache of cast weights would go stale inside a graph.
    return torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda", cache_enabled=False)


class Step:
    def __init__(self, vae: Any, optimiser: Optimiser, shape: BatchShape, device: torch.device) -> None:
        self.shape = shape
        self._vae, self._optimiser = vae, optimiser
        self._pixels = torch.zeros(*shape, 3, dtype=torch.uint8, device=device)
        latent_size = ((shape.frames + 3) // 4, shape.height // 8, shape.width // 8)
        self._noise = torch.zeros(shape.clips, *latent_size, wan21.LATENT_CHANNELS, device=device)
        # A failed capture can leave the default generator unusable.
        self._generator = torch.Generator(device).manual_seed(shape.frames)
        self._loss = torch.zeros((), device=device)
        self._graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, clips: Sequence[torch.Tensor], chance: random.Random) -> float:
        """Learns from a random crop of each clip, and returns the loss."""
        for slot, clip in zip(self._pixels, clips, strict=True):
            for axis, size in enumerate(self.shape[1:]):
                # Clamped, so that the borders are seen about as often as the middle.
                spare = clip.shape[axis] - size
                start = chance.randint(-size // 4, spare + size // 4)
                clip = clip.narrow(axis, min(max(start, 0), spare), size)
            slot.copy_(clip)
        self._noise.normal_(generator=self._generator)
        if self._graph is None:
            self._learn()
        else:
            self._graph.replay()
        return self._loss.item()

    def capture(self, stream: torch.cuda.Stream) -> None:
        """The step must have run on `stream` before. If this raises, the step still runs without a graph."""
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=stream):
            self._learn()
        self._graph = graph

    def _learn(self) -> None:
        clips = signed(self._pixels)
        with autocast(clips.device):
            mean, log_variance = whole_clip.encode(self._vae, clips)
            error = whole_clip.decode(self._vae, mean + (log_variance / 2).exp() * self._noise) - clips
        kl = (mean.square() + log_variance.exp() - log_variance - 1).mean() / 2
        # The absolute error keeps flat colour clean, and the squared error keeps small things from being dropped.
        loss = error.abs().mean() + error.square().mean().sqrt() + _KL_WEIGHT * kl
        self._optimiser.descend(loss)
        self._loss.copy_(loss.detach())
