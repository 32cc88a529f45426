"""Decoding as a guest of ComfyUI: memory, progress, and the way back to the stock decoder."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import torch

from ..errors import OutOfMemoryError, RouteError, UnknownVAEError
from ..kernels.frames import bytes_of
from ..kernels.out_of_memory import is_out_of_memory
from ..kernels.routes import check_route_name
from ..log import decode_logger, warn
from ..vae.frame_files import Chunks
from ..vae.job import Job
from ..vae.latent import check_finite
from ..vae.latent_file import save_latent
from ..vae.memory import ResultTooLargeError
from ..vae.model import Model
from . import host
from .host_model import model_of

_ROUTES_THAT_ALLOW_STOCK = ("auto", "torch")


def as_stock(vae: host.VAE) -> host.VAE:
    """`vae` without TacitAccelerateVAE's changes."""
    return vae.without_tacit() if hasattr(vae, "without_tacit") else vae


def model_or_none(vae: host.VAE, route: str) -> Model | None:
    """None, with a log line that says why, for a VAE that has to decode the stock way."""
    check_route_name(route)
    try:
        return model_of(vae)
    except UnknownVAEError as reason:
        if route not in _ROUTES_THAT_ALLOW_STOCK:
            raise RouteError(f"Route {route} cannot decode this VAE, because {reason}. Use route auto.") from None
        warn(f"This VAE decodes the stock way, because {reason}.")
        return None


def decode(vae: host.VAE, latent: Any, route: str) -> torch.Tensor:
    """What `vae.decode(latent)` returns, through the engine where it can."""
    vae = as_stock(vae)
    model = model_or_none(vae, route)
    if model is None:
        check_finite(latent)
        return vae.decode(latent)

    job = Job(model, latent, route)
    output_device, dtype = torch.device(vae.output_device), host.output_dtype(vae)
    if model.device.type != "cpu":
        result_bytes = math.prod(job.shape) * bytes_of(dtype) if output_device.type != "cpu" else 0
        _make_room(model.device, job.device_bytes + result_bytes)
    decode_logger.info("[Tacit] Decoding %s.", job)
    try:
        return job.collect(output_device, dtype, host.progress_bar(job.frame_count))
    except OutOfMemoryError as error:
        shortage = str(error)
        stock_may_fit = route in _ROUTES_THAT_ALLOW_STOCK and not isinstance(error, ResultTooLargeError)
    if stock_may_fit and not hasattr(vae, "tacit_model"):
        warn(f"{shortage} Handing over to the stock decoder, which may blend tiles.")
        try:
            return vae.decode(job.latent)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
    raise OutOfMemoryError(f"{shortage} {_rescue(job.latent)}")


@contextlib.contextmanager
def streamed(vae: host.VAE, latent: Any, route: str) -> Iterator[tuple[Chunks, tuple[int, ...]]]:
    """The frames of `decode` a few at a time, and the (B, F, H, W, C) shape of them all."""
    vae = as_stock(vae)
    model = model_or_none(vae, route)
    if model is None:
        check_finite(latent)
        images = vae.decode(latent)
        clips = images if images.ndim == 5 else images[None]
        yield (frame[None].float().cpu().clamp(0, 1) for clip in clips for frame in clip), tuple(clips.shape)
        return

    job = Job(model, latent, route)
    if model.device.type != "cpu":
        _make_room(model.device, job.device_bytes)
    decode_logger.info("[Tacit] Decoding %s.", job)
    try:
        with contextlib.closing(job.stream(torch.device("cpu"), host.progress_bar(job.frame_count))) as chunks:
            yield chunks, job.shape
    except OutOfMemoryError as error:
        raise OutOfMemoryError(f"{error} {_rescue(job.latent)}") from None


def _rescue(latent: torch.Tensor) -> str:
    """Save what may have taken an hour to sample, and say where."""
    try:
        path = host.new_output_path("latents/Tacit", ".latent")
        save_latent(latent, path)
    except OSError as error:
        return f"The latent could not be saved ({error}); add a SaveLatent node to keep it."
    return f"The latent is saved as {path}, for `tacit decode` or Load Latent."


def _make_room(device: torch.device, needed: int) -> None:
    """Ask first: Windows does not report a full card, but slows to a crawl in system RAM."""
    free = host.request_memory(device, needed)
    if free < needed:
        warn(
            f"This decode needs {needed / 2**30:.1f} GiB on {device} and only {free / 2**30:.1f} GiB are free, so it "
            "may be very slow. Close other programs that use the card, or use VAE Decode (Tiled)."
        )
