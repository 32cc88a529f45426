"""The public way to decode."""

import os
from collections.abc import Iterator

import torch

from .checkpoint import load_model
from .devices import choose_device
from .job import Job
from .model import Model


class Decoder:
    """A VAE's decoder on one device. `load_vae` makes one."""

    def __init__(self, model: Model) -> None:
        self._model = model

    def decode(
        self, latent: torch.Tensor, *, output_device: torch.device | str = "cpu", route: str = "auto"
    ) -> torch.Tensor:
        """(B, C, T, h, w) as ComfyUI's sampler leaves it -> (B, F, H, W, channels) float32 in 0..1.

        A 4-D latent is a batch of still images, each decoded as one frame.
        """
        return Job(self._model, latent, route).collect(choose_device(output_device))

    def stream(
        self, latent: torch.Tensor, *, output_device: torch.device | str = "cpu", route: str = "auto"
    ) -> Iterator[torch.Tensor]:
        """The frames of `decode`, as (1, f, H, W, channels) chunks: all of one batch item, then all of the next."""
        chunks = Job(self._model, latent, route).stream(choose_device(output_device))
        return (chunk[None] for chunk in chunks)


def load_vae(
    path: str | os.PathLike[str], device: torch.device | str | None = None, dtype: torch.dtype | None = None
) -> Decoder:
    """Open a Wan 2.1 or Qwen-Image VAE. By default it runs on the GPU in bf16, or on the CPU in fp32."""
    return Decoder(load_model(path, device, dtype))
