"""Where to stream frames that are on their way into a picture or a video."""

import math

import torch

from .engine.memory import CPU, free_bytes
from .job import Job

# A chunk's copy, and what converting a few of its frames takes.
_ROOM_IN_FRAMES = 48


def frames_device(job: Job) -> torch.device:
    """The GPU converts them far sooner. But no plan counts that memory, so it must be plenty, and under no budget."""
    device = job.route.device
    if device.type != "cuda" or job.has_budget:
        return CPU
    spare = min(free_bytes(device) + job.resident_bytes, job.granted_bytes) - job.wanted_bytes
    return device if spare >= _ROOM_IN_FRAMES * math.prod(job.shape[2:]) * 4 else CPU
