"""Getting a job's memory from ComfyUI."""

import contextlib
import math
from collections.abc import Callable, Iterator

import torch

from ..errors import BudgetError, OutOfMemoryError
from ..kernels.layout.frames import bytes_of
from ..log import warn
from ..vae.budget import size_text
from ..vae.engine.memory import ResultTooLargeError
from ..vae.job import Job, Progress
from ..vae.network.description import Description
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


def host_stands_by(vae: host.VAE, description: Description, is_also_wanted: bool = False) -> bool:
    """Whether the host does a job that the engine cannot fit, in blended tiles if it has to.

    Those take far less memory than a GroupNorm's exact ones. Saved graphs rely on that, and may have any budget, since
    none used to apply to those families. The headless runner has no host.
    """
    return (description.has_group_norms or is_also_wanted) and not hasattr(vae, "tacit_autoencoder")


@contextlib.contextmanager
def unless_too_large(direction: Direction, stands_by: bool) -> Iterator[None]:
    """Leaves the block if its job does not fit, and the host `stands_by` to do the work instead."""
    try:
        yield
    except (OutOfMemoryError, BudgetError) as error:
        if isinstance(error, ResultTooLargeError) or not stands_by:
            raise
        warn(f"{error} ComfyUI {direction.verb}s it instead, in blended tiles if it has to.")


def result_of(
    job: Job, vae: host.VAE, must_fit: bool, collect: Callable[[torch.device, torch.dtype, Progress], torch.Tensor]
) -> torch.Tensor:
    """Where and how the host keeps results."""
    device, dtype = torch.device(vae.output_device), host.output_dtype(vae)
    make_room(job, math.prod(job.shape) * bytes_of(dtype) if device.type != "cpu" else 0, must_fit)
    return collect(device, dtype, host.progress_bar(job.frame_count))
