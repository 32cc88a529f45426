"""Decoding as a guest of ComfyUI: memory, progress, and the way back to a VAE's own modules."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ..errors import BudgetError, DecodeError, UnknownVAEError
from ..files.frame_files import Chunks
from ..kernels.routes import check_route_name
from ..log import warn
from ..vae.autoencoder import Autoencoder
from ..vae.job import Job
from ..vae.latent import check_finite, video_member
from ..vae.options import Options
from ..vae.streaming import frames_device
from . import host
from .host_vae import autoencoder_of
from .own_modules import OwnModules, own_modules
from .rescue import keeping
from .room import make_room, result_if_it_fits
from .vae_options import inheriting


def as_stock(vae: host.VAE) -> host.VAE:
    """`vae` without TacitAccelerateVAE's changes."""
    return vae.without_tacit() if hasattr(vae, "without_tacit") else vae


def decoder_for(vae: host.VAE, route: str) -> Autoencoder | OwnModules:
    """`vae` on the engine, or else how its own modules are to run."""
    check_route_name(route)
    stock = as_stock(vae)
    try:
        return autoencoder_of(stock)
    except UnknownVAEError as reason:
        return own_modules(stock, str(reason), route)


def decode(vae: host.VAE, latent: Any, options: Options) -> torch.Tensor:
    """What `vae.decode(latent)` returns, through the engine where it can."""
    decoder = decoder_for(vae, options.route)
    return decode_with(decoder, vae, latent, options, lambda: as_stock(vae).decode(latent))


def decode_with(
    decoder: Autoencoder | OwnModules, vae: host.VAE, latent: Any, options: Options, by_host: Callable[[], torch.Tensor]
) -> torch.Tensor:
    if isinstance(decoder, Autoencoder):
        options = inheriting(options, vae)
        with _rescued_job(decoder, latent, options) as job:
            if (frames := result_if_it_fits(job, vae, options.budget is not None, job.collect)) is not None:
                return frames
        decoder = own_modules(as_stock(vae), "an exact decode does not fit", options.route)
    with _without_engine(decoder, latent, options):
        return by_host()


def _without_engine(modules: OwnModules, latent: Any, options: Options) -> contextlib.AbstractContextManager[None]:
    """Around a decode by the VAE's own modules."""
    check_finite(latent)
    if options.budget is not None:
        warn("vram_budget has no effect on a VAE that decodes with its own modules.")
    if options.algorithm == "winograd":
        warn(f"Algorithm {options.algorithm} has no effect on a VAE that decodes with its own modules.")
    return modules.decoding()


@contextlib.contextmanager
def streamed(vae: host.VAE, latent: Any, options: Options) -> Iterator[tuple[Chunks, tuple[int, ...]]]:
    """The frames of `decode` a few at a time, and the (B, F, H, W, C) shape of them all."""
    decoder = decoder_for(vae, options.route)
    if isinstance(decoder, OwnModules):
        with _without_engine(decoder, latent, options):
            images = as_stock(vae).decode(latent)
        clips = images if images.ndim == 5 else images[None]
        yield (frame[None].float().cpu().clamp(0, 1) for clip in clips for frame in clip), tuple(clips.shape)
        return
    with _rescued_job(decoder, latent, inheriting(options, vae)) as job:
        make_room(job)
        with contextlib.closing(job.stream(frames_device(job), host.progress_bar(job.frame_count))) as chunks:
            yield chunks, job.shape


@contextlib.contextmanager
def _rescued_job(autoencoder: Autoencoder, latent: Any, options: Options) -> Iterator[Job]:
    """If the decode cannot finish or the budget falls short, here or in the block, the latent is saved."""
    with keeping(video_member(latent), (DecodeError, BudgetError)):
        yield autoencoder.job(latent, options)
