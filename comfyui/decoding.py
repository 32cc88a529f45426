"""Decoding as a guest of ComfyUI: memory, progress, and the way back to a VAE's own modules."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ..errors import BudgetError, DecodeError, InputError, TacitError, UnknownVAEError
from ..files.frame_files import Chunks
from ..kernels.routes import check_route_name
from ..kernels.runtime.out_of_memory import is_out_of_memory
from ..log import warn
from ..vae.autoencoder import Autoencoder
from ..vae.families import seedvr2
from ..vae.families.recognition import VAES_BY_LATENT_CHANNELS
from ..vae.latent import check_finite, video_member
from ..vae.network.description import Description
from ..vae.network.direction import DECODE
from ..vae.options import Options
from ..vae.streaming import frames_device
from . import host
from .host_vae import autoencoder_of
from .node_text import showing
from .own_modules import OwnModules, own_modules
from .rescue import keeping
from .room import host_stands_by, make_room, result_of, unless_too_large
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


def as_the_host_reads(latent: Any, description: Description) -> Any:
    """The shapes that ComfyUI takes beyond the library's."""
    latent = video_member(latent)
    if not isinstance(latent, torch.Tensor) or not latent.numel():
        return latent
    if description.images_only and latent.ndim == 5:
        return latent[:, :, 0]
    if description.family == seedvr2.FAMILY and latent.ndim == 4 and latent.shape[1] % description.latent_channels == 0:
        return latent.unflatten(1, (description.latent_channels, -1))
    return latent


def decode(vae: host.VAE, latent: Any, options: Options) -> torch.Tensor:
    """What `vae.decode(latent)` returns, through the engine where it can."""
    decoder = decoder_for(vae, options.route)
    return decode_with(decoder, vae, latent, options, lambda: as_stock(vae).decode(latent))


def decode_with(
    decoder: Autoencoder | OwnModules, vae: host.VAE, latent: Any, options: Options, by_host: Callable[[], torch.Tensor]
) -> torch.Tensor:
    with showing() as outcome:
        if isinstance(decoder, Autoencoder):
            options, description = inheriting(options, vae), decoder.description
            stands_by = host_stands_by(vae, description, description.grows_with_the_clip and options.budget is None)
            with _rescuing(latent), unless_too_large(DECODE, stands_by):
                job = decoder.job(as_the_host_reads(latent, description), options)
                frames, outcome.job = result_of(job, vae, stands_by, job.collect), job
                return frames[:, 0] if description.images_only else frames
            decoder = too_large(vae, description, options.route)
        with _without_engine(decoder, vae, latent, options):
            return by_host()


def too_large(vae: host.VAE, description: Description, route: str) -> OwnModules:
    """An image VAE has no conv3d calls for a forced route to take."""
    return own_modules(as_stock(vae), "an exact decode does not fit", "torch" if description.images_only else route)


@contextlib.contextmanager
def _without_engine(modules: OwnModules, vae: host.VAE, latent: Any, options: Options) -> Iterator[None]:
    """Around a decode by the VAE's own modules."""
    check_finite(latent)
    if options.budget is not None:
        warn("vram_budget has no effect on a VAE that decodes with its own modules.")
    if options.algorithm == "winograd":
        warn(f"Algorithm {options.algorithm} has no effect on a VAE that decodes with its own modules.")
    try:
        with modules.decoding():
            yield
    except Exception as error:
        # Only afterwards, since some VAEs take more than the channels that they declare.
        if not (isinstance(error, TacitError) or is_out_of_memory(error) or host.is_cancellation(error)):
            _check_channels(vae, tuple(latent.shape))
        raise


def _check_channels(vae: host.VAE, shape: tuple[int, ...]) -> None:
    taken = getattr(vae, "latent_channels", None)
    if isinstance(taken, int) and len(shape) > 1 and shape[1] != taken:
        fitting = VAES_BY_LATENT_CHANNELS.get(shape[1])
        advice = f"Use the {fitting} VAE." if fitting else "Use the VAE of the model that made the latent."
        raise InputError(f"The latent has {shape[1]} channels (shape {shape}), but this VAE takes {taken}. {advice}")


@contextlib.contextmanager
def streamed(vae: host.VAE, latent: Any, options: Options) -> Iterator[tuple[Chunks, tuple[int, ...]]]:
    """The frames of `decode` a few at a time, and the (B, F, H, W, C) shape of them all."""
    decoder = decoder_for(vae, options.route)
    with showing() as outcome:
        if isinstance(decoder, Autoencoder):
            options, description = inheriting(options, vae), decoder.description
            stands_by = host_stands_by(vae, description)
            with _rescuing(latent):
                with unless_too_large(DECODE, stands_by):
                    job = decoder.job(as_the_host_reads(latent, description), options)
                    make_room(job, must_fit=stands_by)
                    outcome.job = job
                if outcome.job:
                    # A batch of images makes one video, as it does for the host.
                    shape = (1, job.frame_count, *job.shape[2:]) if description.images_only else job.shape
                    chunks = job.stream(frames_device(job), host.progress_bar(job.frame_count))
                    with contextlib.closing(chunks):
                        yield chunks, shape
                    return
            decoder = too_large(vae, description, options.route)
        with _without_engine(decoder, vae, latent, options):
            images = as_stock(vae).decode(latent)
        clips = images if images.ndim == 5 else images[None]
        yield (frame[None].float().cpu().clamp(0, 1) for clip in clips for frame in clip), tuple(clips.shape)


def _rescuing(latent: Any) -> contextlib.AbstractContextManager[None]:
    """If the decode in the block cannot finish or the budget falls short, the latent is saved."""
    return keeping(video_member(latent), (DecodeError, BudgetError))
