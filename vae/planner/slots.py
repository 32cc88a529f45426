"""How much memory a frame takes in the pool."""

import math

import torch

from ...kernels.layout.frames import RUN, bytes_of, round_up

ALIGNMENT = 512

FrameShape = tuple[int, int, int]


def stored_shape(shape: FrameShape, dense: bool) -> FrameShape:
    return shape if dense else (*shape[:2], round_up(shape[2], RUN))


def slot_size(shape: FrameShape, dtype: torch.dtype, dense: bool = False) -> int:
    """Frames are in the kernels' layout unless they are `dense`."""
    return round_up(math.prod(stored_shape(shape, dense)) * bytes_of(dtype), ALIGNMENT)
