"""How much RAM a job pins. It cannot be swapped out, and torch keeps it once it is freed."""

import torch

from ...kernels.layout.frames import bytes_of
from ..planner.plan import Plan
from ..planner.program import Program
from ..planner.section import OUTPUT_BUFFERS
from .host_frames import COPIES_IN_FLIGHT
from .pixel_frames import PINNED_PICTURES


def _as_allocated(size: int) -> int:
    """torch pins in powers of two."""
    return 1 << (size - 1).bit_length() if size else 0


def pinned_bytes(program: Program, plan: Plan, parks_weights: bool) -> int:
    first, later = plan.sections[0], () if plan.frames_stay else plan.sections[1:]
    results = OUTPUT_BUFFERS * _as_allocated(plan.sections[-1].output_buffer_bytes // OUTPUT_BUFFERS)
    uploads = plan.input_size[0] * first.tiles * (1 + len(first.summed_stages))
    pictures = min(PINNED_PICTURES, uploads) * _as_allocated(first.upload_elements * bytes_of(torch.float32))
    between = (COPIES_IN_FLIGHT + 1) * sum(_as_allocated(max(section.input_slots)) for section in later)
    stages = range(len(program.methods) if parks_weights else 0)
    weights = sum(_as_allocated(program.weight_bytes_of(range(stage, stage + 1))) for stage in stages)
    return results + pictures + between + weights
