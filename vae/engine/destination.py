"""The tensor that collects a job's parts."""

import math

import torch

from .engine import ResultPart


def part_of(frames: torch.Tensor, first: int, part: ResultPart) -> torch.Tensor:
    """Where a part belongs in (F, H, W, C) frames that start with frame `first`."""
    own, rows, columns = part.place
    return frames[own.start - first : own.stop - first, rows.start : rows.stop, columns.start : columns.stop]


class Destination:
    def __init__(self, clips: torch.Tensor) -> None:
        """`clips` is (B, F, H, W, C), with any strides."""
        self._clips = clips
        self._first_untouched = 0
        """Counted through all clips. Nothing has been written to this frame or to any later one."""

    @property
    def untouched_bytes(self) -> int:
        """The RAM that the system has yet to give it."""
        if self._clips.device.type != "cpu":
            return 0
        frames = math.prod(self._clips.shape[:2]) - self._first_untouched
        return frames * math.prod(self._clips.shape[2:]) * self._clips.element_size()

    def place(self, item: int, part: ResultPart) -> None:
        part_of(self._clips[item], 0, part).copy_(part.pixels)
        self._first_untouched = max(self._first_untouched, item * self._clips.shape[1] + part.place.frames.stop)

    def touch_next_frame(self) -> bool:
        """The system gives RAM its pages only as they are first written, which takes longer than the copy.

        Returns whether there was a frame left to touch.
        """
        if not self.untouched_bytes:
            return False
        self._clips[divmod(self._first_untouched, self._clips.shape[1])].zero_()
        self._first_untouched += 1
        return True
