"""The layout that the kernels read and write: (H, W, C), each pixel padded with zeros to whole runs of channels."""

from collections.abc import Iterable

import torch

RUN = 8
"""Channels that the kernels move at once."""


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


def bytes_of(dtype: torch.dtype) -> int:
    """`dtype.itemsize`, which torch 2.0 lacks."""
    return torch.finfo(dtype).bits // 8


def new_frame(shape: tuple[int, int, int], like: torch.Tensor) -> torch.Tensor:
    """An uninitialised frame. Whoever fills it writes the padding too."""
    height, width, channels = shape
    padded = like.new_empty(height, width, round_up(channels, RUN))
    return padded if channels % RUN == 0 else padded[..., :channels]


def with_padding(frame: torch.Tensor) -> torch.Tensor:
    """A frame in the kernels' layout, as the dense tensor that includes its padding."""
    height, width, channels = frame.shape
    return frame if channels % RUN == 0 else frame.as_strided((height, width, frame.stride(1)), frame.stride())


def zero_padding(frame: torch.Tensor) -> None:
    """For a frame that torch fills, and not a kernel."""
    if frame.shape[2] % RUN:
        with_padding(frame)[..., frame.shape[2] :].zero_()


def addresses(frames: Iterable[torch.Tensor]) -> tuple[int, ...]:
    return tuple(map(torch.Tensor.data_ptr, frames))
