"""One direction of a diffusers VAE on the engine, with diffusers' layout of tensors."""

import contextlib
import functools
from collections.abc import Iterator

import torch

from ...errors import UnknownVAEError
from ...vae.autoencoder import Autoencoder
from ...vae.checkpoint import Checkpoint
from ...vae.options import Options
from .classes import VAEClass


class Engine:
    def __init__(self, checkpoint: Checkpoint, kind: VAEClass, device: torch.device, dtype: torch.dtype) -> None:
        self._checkpoint, self._kind = checkpoint, kind
        # diffusers cannot offload packed weights, so they leave the GPU after each call.
        self._autoencoder = Autoencoder(checkpoint, device, dtype, resident=False)

    def check_shape(self, given: torch.Tensor) -> None:
        """What the engine would crop or refuse is diffusers' to judge."""
        own = self._autoencoder.description
        fits = given.ndim == self._kind.axes and given.numel() > 0 and given.is_floating_point()
        fits = fits and given.shape[1] == (own.image_channels if own.encodes else own.latent_channels)
        frames = given.shape[2] if given.ndim == 5 else 1
        fits = fits and (frames == 1 or not own.images_only)
        if fits and own.encodes:
            fits = not any([(frames - 1) % own.frame_scale, *(side % own.scale for side in given.shape[-2:])])
        if not fits:
            raise UnknownVAEError(f"this call gives it a tensor of shape {tuple(given.shape)}")

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        with torch.no_grad(), torch.autocast(self._autoencoder.device.type, enabled=False):
            yield

    def decode(self, latent: torch.Tensor, options: Options, dtype: torch.dtype) -> torch.Tensor:
        device = self._autoencoder.device
        with self._running():
            job = self._autoencoder.job(latent, options, unit_range=False)
            items, *size, channels = job.shape
            pixels = torch.empty((items, channels, *size), dtype=dtype, device=device)
            job.fill(pixels.movedim(1, -1))
        pixels = pixels.clamp_(-1, 1) if self._kind.clamps else pixels
        return pixels if latent.ndim == 5 else pixels[:, :, 0]

    def _encoded(
        self, encoder: Autoencoder, pixels: torch.Tensor, options: Options, dtype: torch.dtype
    ) -> torch.Tensor:
        clips = (pixels if pixels.ndim == 5 else pixels[:, :, None]).movedim(1, -1).unbind()
        with self._running():
            latent = encoder.encode_job(clips, options, unit_range=False).latent(encoder.device, dtype)
        return latent[:, :, None] if latent.ndim < pixels.ndim else latent

    def mean(self, pixels: torch.Tensor, options: Options, dtype: torch.dtype) -> torch.Tensor:
        return self._encoded(self._autoencoder, pixels, options, dtype)

    def log_variance(self, pixels: torch.Tensor, options: Options, dtype: torch.dtype) -> torch.Tensor:
        return self._encoded(self._variance_encoder, pixels, options, dtype)

    @functools.cached_property
    def _variance_encoder(self) -> Autoencoder:
        """The same encoder, with the variance's filters in the place of the mean's. LTX has one for all channels."""
        weights, channels = dict(self._checkpoint.weights), self._checkpoint.description.latent_channels
        layer = next(name for name in self._kind.moments_layers if f"{name}.weight" in weights)
        for name in (f"{layer}.weight", f"{layer}.bias"):
            rest = weights[name][channels:]
            weights[name] = torch.cat([rest.expand(channels, *rest.shape[1:]), rest])
        device, dtype = self._autoencoder.device, self._autoencoder.dtype
        return Autoencoder(self._checkpoint._replace(weights=weights), device, dtype, resident=False)
