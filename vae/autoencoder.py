"""The public way to decode."""

import contextlib
import os
from collections.abc import Generator, Iterator

import torch

from .checkpoint import load_model
from .devices import choose_device
from .engine.model import Model
from .job import Job


def _with_batch_axis(chunks: Generator[torch.Tensor, None, None]) -> Iterator[torch.Tensor]:
    # Closing a generator expression would leave the decode, and its memory, alive under Python 3.12.
    with contextlib.closing(chunks):
        yield from (chunk[None] for chunk in chunks)


class Decoder:
    """A VAE's decoder on one device. `load_vae` makes one."""

    def __init__(self, model: Model) -> None:
        self._model = model

    def decode(
        self,
        latent: torch.Tensor,
        *,
        vram_budget: int | None = None,
        output_device: torch.device | str = "cpu",
        route: str = "auto",
        seed: int = 0,
        algorithm: str = "direct",
    ) -> torch.Tensor:
        """(B, C, T, h, w) as ComfyUI's sampler leaves it -> (B, F, H, W, channels) float32 in 0..1.

        A 4-D latent is a batch of still images, each decoded as one frame. `vram_budget` is in bytes and includes the
        weights, but not the result; the default is whatever is free. It changes the speed, and never the picture.
        `seed` fixes the noise that some LTX VAEs add.

        `algorithm="winograd"` is faster on wide decoders, for more memory and more rounding error. Its last
        bits do depend on the budget and on free memory. Where it cannot run, it warns once and decodes directly.
        """
        job = Job(self._model, latent, route, vram_budget, seed=seed, algorithm=algorithm)
        return job.collect(choose_device(output_device))

    def stream(
        self,
        latent: torch.Tensor,
        *,
        vram_budget: int | None = None,
        output_device: torch.device | str = "cpu",
        route: str = "auto",
        seed: int = 0,
        algorithm: str = "direct",
    ) -> Iterator[torch.Tensor]:
        """The frames of `decode`, as (1, f, H, W, channels) chunks: all of one batch item, then all of the next."""
        job = Job(self._model, latent, route, vram_budget, seed=seed, algorithm=algorithm)
        return _with_batch_axis(job.stream(choose_device(output_device)))


def load_vae(
    path: str | os.PathLike[str], device: torch.device | str | None = None, dtype: torch.dtype | None = None
) -> Decoder:
    """Open a Wan 2.1, Wan 2.2, Qwen-Image, LTX or HunyuanVideo 1.5 VAE.

    By default it runs on the GPU in bf16, or on the CPU in fp32.
    """
    return Decoder(load_model(path, device, dtype))
