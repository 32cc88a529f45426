"""Getting a job's memory from ComfyUI."""

import math
from collections.abc import Callable

import torch

from ..errors import OutOfMemoryError
from ..kernels.layout.frames import bytes_of
from ..log import warn
from ..vae.budget import size_text
from ..vae.engine.memory import ResultTooLargeError
from ..vae.job import Job, Progress
from . import host


def make_room(job: Job, result_bytes: int = 0, must_fit: bool = False) -> None:
    """Ask first: Windows does not report a full card, but slows to a crawl in system RAM."""
    device = job.route.device
    if device.type == "cpu":
        return
    free = host.request_memory(device, job.wanted_bytes + result_bytes) + job.resident_bytes
    job.granted_bytes = free - result_bytes
    if job.granted_bytes < job.wanted_bytes and free < (least := job.least_bytes + result_bytes):
        verb = job.direction.verb
        shortage = f"This {verb} needs {size_text(least)} on {device} and only {size_text(free)} are free"
        if must_fit:
            raise OutOfMemoryError(f"{shortage}.")
        warn(f"{shortage}, so it may be very slow. Close other programs that use the card.")


def result_if_it_fits(
    job: Job, vae: host.VAE, has_budget: bool, collect: Callable[[torch.device, torch.dtype, Progress], torch.Tensor]
) -> torch.Tensor | None:
    """Where and how the host keeps results. None means that the host has to do the work itself."""
    # Only the host's blended tiles can make a long clip's attention smaller.
    host_may_fit = job.grows_with_the_clip and not has_budget
    device, dtype = torch.device(vae.output_device), host.output_dtype(vae)
    try:
        make_room(job, math.prod(job.shape) * bytes_of(dtype) if device.type != "cpu" else 0, must_fit=host_may_fit)
        return collect(device, dtype, host.progress_bar(job.frame_count))
    except OutOfMemoryError as error:
        if isinstance(error, ResultTooLargeError) or not host_may_fit:
            raise
        warn(f"{error} ComfyUI {job.direction.verb}s it instead, in blended tiles if it has to.")
    return None
