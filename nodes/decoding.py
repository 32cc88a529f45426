"""Decoding as a guest of ComfyUI: memory, progress, and the way back to the stock decoder."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import torch

from ..errors import BudgetError, OutOfMemoryError, RouteError, UnknownVAEError
from ..kernels.frames import bytes_of
from ..kernels.routes import check_route_name
from ..log import warn
from ..vae.budget import size_text
from ..vae.frame_files import Chunks
from ..vae.job import Job
from ..vae.latent import check_finite, checked_latent
from ..vae.latent_file import save_latent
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


def decode(vae: host.VAE, latent: Any, route: str, budget: int | None = None) -> torch.Tensor:
    """What `vae.decode(latent)` returns, through the engine where it can."""
    with _job_or_none(vae, latent, route, budget) as job:
        if job is None:
            return as_stock(vae).decode(latent)
        output_device, dtype = torch.device(vae.output_device), host.output_dtype(vae)
        _make_room(job, math.prod(job.shape) * bytes_of(dtype) if output_device.type != "cpu" else 0)
        return job.collect(output_device, dtype, host.progress_bar(job.frame_count))


@contextlib.contextmanager
def streamed(vae: host.VAE, latent: Any, route: str, budget: int | None) -> Iterator[tuple[Chunks, tuple[int, ...]]]:
    """The frames of `decode` a few at a time, and the (B, F, H, W, C) shape of them all."""
    with _job_or_none(vae, latent, route, budget) as job:
        if job is None:
            images = as_stock(vae).decode(latent)
            clips = images if images.ndim == 5 else images[None]
            yield (frame[None].float().cpu().clamp(0, 1) for clip in clips for frame in clip), tuple(clips.shape)
            return
        _make_room(job)
        with contextlib.closing(job.stream(torch.device("cpu"), host.progress_bar(job.frame_count))) as chunks:
            yield chunks, job.shape


@contextlib.contextmanager
def _job_or_none(vae: host.VAE, latent: Any, route: str, budget: int | None) -> Iterator[Job | None]:
    """If memory or the budget falls short, here or in the block, the latent is saved."""
    model = model_or_none(as_stock(vae), route)
    if model is None:
        check_finite(latent)
        if budget is not None:
            warn("vram_budget has no effect on a VAE that decodes the stock way.")
        yield None
        return
    try:
        yield Job(model, latent, route, getattr(vae, "tacit_budget", None) if budget is None else budget)
    except (OutOfMemoryError, BudgetError) as error:
        raise type(error)(f"{error} {_rescue(checked_latent(latent, model.description))}") from None


def _rescue(latent: torch.Tensor) -> str:
    """Save what may have taken an hour to sample, and say where."""
    try:
        path = host.new_output_path("latents/Tacit", ".latent")
        save_latent(latent, path)
    except OSError as error:
        return f"The latent could not be saved ({error}); add a SaveLatent node to keep it."
    return f"The latent is saved as {path}, for `tacit decode` or Load Latent."


def _make_room(job: Job, result_bytes: int = 0) -> None:
    """Ask first: Windows does not report a full card, but slows to a crawl in system RAM."""
    device = job.route.device
    if device.type == "cpu":
        return
    free = host.request_memory(device, job.wanted_bytes + result_bytes)
    job.granted_bytes = free - result_bytes
    if job.granted_bytes < job.wanted_bytes and free < (least := job.least_bytes + result_bytes):
        warn(
            f"This decode needs {size_text(least)} on {device} and only {size_text(free)} are free, so it may be "
            "very slow. Close other programs that use the card."
        )
