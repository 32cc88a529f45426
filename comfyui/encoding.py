"""Encoding as a guest of ComfyUI: its way of reading a batch of images, and the way back to its own encoder."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..errors import BudgetError, InputError, RouteError, UnknownVAEError
from ..log import warn, warn_once
from ..vae.autoencoder import Autoencoder
from ..vae.encode_job import EncodeJob
from ..vae.network.direction import ENCODE
from ..vae.options import Options
from ..vae.pixels import clips_in
from . import host
from .decoding import as_stock
from .host_vae import autoencoder_of
from .node_text import showing
from .room import host_stands_by, result_of, unless_too_large
from .vae_options import inheriting


def encoder_for(vae: host.VAE, pixels: Any = None) -> Autoencoder | str:
    """`vae` on the engine, or else the reason why not, which completes "... because"."""
    if torch.is_grad_enabled() and getattr(pixels, "requires_grad", False):
        return "its caller asks for gradients"
    try:
        return autoencoder_of(as_stock(vae), ENCODE)
    except UnknownVAEError as reason:
        return str(reason)


def _encoder_for_images(vae: host.VAE, pixels: Any) -> Autoencoder | str:
    encoder = encoder_for(vae, pixels)
    if isinstance(encoder, str) or not isinstance(pixels, torch.Tensor):
        return encoder
    if not pixels.is_floating_point():
        return f"its pixels are {pixels.dtype} and not floating point"
    scale = encoder.description.scale
    if not getattr(vae, "crop_input", True) and any(side % scale for side in pixels.shape[-3:-1]):
        return f"the frames' sides are not multiples of {scale}, and it does not crop them"
    return encoder


def stock_notice(reason: str) -> str:
    return f"This VAE encodes the stock way, because {reason}."


def _clips_as_the_host_reads(vae: host.VAE, pixels: Any, scale: int) -> Sequence[torch.Tensor]:
    if not isinstance(pixels, torch.Tensor) or pixels.ndim not in (4, 5):
        found = f"shape {tuple(pixels.shape)}" if isinstance(pixels, torch.Tensor) else f"type {type(pixels).__name__}"
        raise InputError(f"The pixels have {found}, but must be an IMAGE: (frames, height, width, channels).")
    # The host would crop frames that are too small to nothing, and the error should give their real size.
    if hasattr(vae, "vae_encode_crop_pixels") and min(pixels.shape[-3:-1]) >= scale:
        given, pixels = pixels.shape, vae.vae_encode_crop_pixels(pixels)
        if pixels.ndim == 5 and (kept := pixels.shape[1]) < given[1]:
            loss = (
                f"ComfyUI crops the frames of a 5-D batch to a multiple of {scale} too, which leaves {kept} of "
                f"{given[1]}. Give each clip as a 4-D IMAGE to keep them."
            )
            if not kept:
                raise InputError(loss)
            warn(loss)
    if pixels.ndim == 4:
        pixels = pixels[:, None] if getattr(vae, "not_video", False) else pixels[None]
    return clips_in(pixels)


def lenient_job(
    encoder: Autoencoder, clips: Sequence[torch.Tensor], options: Options, unit_range: bool = True
) -> EncodeJob:
    """Accelerate VAE's route and budget were checked for decoding. Where they cannot encode, the graph still runs."""
    try:
        return encoder.encode_job(clips, options, unit_range)
    except RouteError as refusal:
        if options.route == "auto":
            raise
        warn(f"{refusal} This encode goes on with route auto.")
        return lenient_job(encoder, clips, options._replace(route="auto"), unit_range)
    except BudgetError as refusal:
        warn(f"{refusal} This encode goes on in that minimum.")
        least = encoder.encode_job(clips, options._replace(budget=None), unit_range).least_bytes
        return encoder.encode_job(clips, options._replace(budget=least), unit_range)


def _encoded(
    new_job: Callable[[], EncodeJob], vae: host.VAE, stands_by: bool, by_host: Callable[[], torch.Tensor]
) -> torch.Tensor:
    with showing() as outcome:
        with unless_too_large(ENCODE, stands_by):
            job = new_job()
            job.tell_losses(warn)
            latent, outcome.job = result_of(job, vae, stands_by, job.latent), job
            return latent
        return by_host()


def encode(vae: host.VAE, pixels: Any, options: Options) -> torch.Tensor:
    """What `vae.encode(pixels)` returns, through the engine where it can."""
    options.check()
    encoder, stock = _encoder_for_images(vae, pixels), as_stock(vae)
    if isinstance(encoder, str):
        if options.route not in ("auto", "torch"):
            raise RouteError(f"Route {options.route} cannot encode with this VAE, because {encoder}. Use route auto.")
        with showing():
            warn(stock_notice(encoder) + " vram_budget has no effect on it." * (options.budget is not None))
            return stock.encode(pixels)
    options, description = inheriting(options, vae), encoder.description
    clips = _clips_as_the_host_reads(stock, pixels, description.scale)
    stands_by = host_stands_by(stock, description, description.grows_with_the_clip and options.budget is None)
    return _encoded(lambda: encoder.encode_job(clips, options), stock, stands_by, lambda: stock.encode(pixels))


def encode_for_another_node(
    stock: host.VAE, pixels: Any, options: Options, by_host: Callable[[], torch.Tensor]
) -> torch.Tensor:
    """Whatever that node could encode without Accelerate VAE, it still can."""
    if isinstance(encoder := _encoder_for_images(stock, pixels), str):
        with showing():
            warn_once(stock_notice(encoder))
            return by_host()
    clips = _clips_as_the_host_reads(stock, pixels, encoder.description.scale)
    stands_by = host_stands_by(stock, encoder.description, is_also_wanted=True)
    return _encoded(lambda: lenient_job(encoder, clips, options), stock, stands_by, by_host)
