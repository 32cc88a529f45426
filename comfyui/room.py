"""Getting a job's memory from ComfyUI."""

import contextlib
import math
from collections.abc import Callable, Iterator

import torch

from ..errors import OutOfMemoryError
from ..kernels.conv.attention import ClipTooLongError
from ..kernels.layout.frames import bytes_of
from ..log import warn
from ..vae.budget import size_text
from ..vae.engine.memory import ResultTooLargeError
from ..vae.job import Job, Progress
from ..vae.network.direction import Direction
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


def keep_to_spare_memory(job: Job) -> None:
    """For a node that calls a network itself. It has made its own room, and may still need what is loaded."""
    if job.route.device.type != "cpu":
        job.granted_bytes = host.spare_memory(job.route.device) + job.resident_bytes


def _leave_to_host(error: Exception, direction: Direction) -> None:
    warn(f"{error} ComfyUI {direction.verb}s it instead, in blended tiles if it has to.")


@contextlib.contextmanager
def unless_too_long(direction: Direction, has_budget: bool) -> Iterator[None]:
    """Leaves the block if the engine refuses the clip's length, and the host may do the work instead."""
    try:
        yield
    except ClipTooLongError as error:
        if has_budget:
            raise
        _leave_to_host(error, direction)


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
        _leave_to_host(error, job.direction)
    return None
