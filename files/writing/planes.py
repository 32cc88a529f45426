"""Turns frames into the whole numbers that a file holds, on the device where they lie.

Nothing here is a product or a convolution, so neither cuBLAS nor TF32 can get in.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch

Conversion = Callable[[torch.Tensor], list[torch.Tensor]]
"""From (f, H, W, 1, 3 or 4) in 0..1 to planes, each with the frames first."""

_RED, _BLUE = 0.2126, 0.0722  # Their shares of brightness in BT.709.
_FRAMES_AT_ONCE = 4


def _with_colour(frames: torch.Tensor) -> torch.Tensor:
    return frames.expand(-1, -1, -1, 3) if frames.shape[-1] == 1 else frames


def packed_bytes(frames: torch.Tensor) -> list[torch.Tensor]:
    """One plane, of RGB or RGBA."""
    return [(_with_colour(frames) * 255).round_().byte().contiguous()]


def _half_as_wide(plane: torch.Tensor) -> torch.Tensor:
    """Each sample lies on an even column, which is where players expect it."""
    padded = torch.cat([plane[..., :1], plane, plane[..., -1:]], dim=-1)
    return (padded[..., :-2:2] + padded[..., 2::2]).add_(padded[..., 1:-1:2], alpha=2).mul_(1 / 4)


def _half_as_high(plane: torch.Tensor) -> torch.Tensor:
    """Each sample lies between two rows."""
    last = plane[..., -1:, :]
    padded = torch.cat([plane[..., :1, :], plane, *[last] * (1 + plane.shape[-2] % 2)], dim=-2)
    inner = padded[..., 1:-2:2, :] + padded[..., 2:-1:2, :]
    return (padded[..., :-3:2, :] + padded[..., 3::2, :]).add_(inner, alpha=3).mul_(1 / 8)


def yuv_planes(frames: torch.Tensor, pixel_format: str) -> list[torch.Tensor]:
    """Limited-range BT.709, in one of FFmpeg's planar formats such as yuv420p or yuva444p10le."""
    bits, dtype = (10, torch.int16) if pixel_format.endswith("10le") else (8, torch.uint8)
    step = 2 ** (bits - 8)
    red, green, blue = _with_colour(frames).unbind(-1)[:3]
    luma = (green * (1 - _RED - _BLUE)).add_(red, alpha=_RED).add_(blue, alpha=_BLUE)
    chroma = torch.stack([(blue - luma).mul_(0.5 / (1 - _BLUE)), (red - luma).mul_(0.5 / (1 - _RED))])
    if "444" not in pixel_format:
        chroma = _half_as_wide(chroma)
    if "420" in pixel_format:
        chroma = _half_as_high(chroma)
    planes = [luma.mul_(219 * step).add_(16 * step), *chroma.mul_(224 * step).add_(128 * step).unbind()]
    if pixel_format.startswith("yuva"):
        planes.append(frames[..., 3] * (2**bits - 1))
    return [plane.round().to(dtype).contiguous() for plane in planes]


class Picture(NamedTuple):
    """One converted frame. Its copy from the GPU may still be under way, so that the decode need not wait."""

    planes: list[torch.Tensor]
    copied: torch.cuda.Event | None

    @property
    def nbytes(self) -> int:
        return sum(plane.numel() * plane.element_size() for plane in self.planes)

    def arrays(self) -> list[np.ndarray]:
        if self.copied is not None:
            self.copied.synchronize()
        return [plane.numpy() for plane in self.planes]


def _on_host(frames: torch.Tensor, convert: Conversion) -> tuple[list[torch.Tensor], torch.cuda.Event | None]:
    if frames.is_cuda:
        # The card may be full, or no more RAM can be pinned. Any other fault comes again in the plain copy below.
        with contextlib.suppress(RuntimeError):
            planes = [plane.to("cpu", non_blocking=True) for plane in convert(frames)]
            # Blocking, so that the threads that wait leave their cores to those that compress.
            copied = torch.cuda.Event(blocking=True)
            copied.record(torch.cuda.current_stream(frames.device))
            return planes, copied
    return convert(frames.cpu()), None


def converted(chunks: Iterable[torch.Tensor], convert: Conversion) -> Iterator[Picture]:
    for chunk in chunks:
        for frames in chunk.split(_FRAMES_AT_ONCE):
            planes, copied = _on_host(frames, convert)
            for index in range(len(frames)):
                yield Picture([plane[index] for plane in planes], copied)
