"""Whole frames that wait between two sections: in host memory, unless the plan has them stay on the device."""

import collections
import functools
from collections.abc import Iterable, Mapping

import torch

from ...kernels.layout.frames import with_padding, zero_padding
from ..network.reach import within
from .memory import copy_to_host, new_buffer, pinned_like, plain_empty
from .running_stage import Region, Values

COPIES_IN_FLIGHT = 8


class HostFrames:
    def __init__(self, clips: Mapping[str, torch.Tensor], frames: range) -> None:
        """Each clip is (F, H, W, C), and holds `frames`."""
        self._clips, self._frames = clips, frames
        self._arriving: collections.deque[tuple[torch.cuda.Event, torch.Tensor, torch.Tensor]] = collections.deque()
        self._last_serials: dict[str, int] = {}
        self._repeats: set[tuple[str, int]] = set()

    @classmethod
    def empty(
        cls, values: Iterable[tuple[str, int]], whole: Region, dtype: torch.dtype, staying_on: torch.device | None
    ) -> "HostFrames":
        new = functools.partial(plain_empty, device=staying_on) if staying_on else new_buffer
        return cls({name: new((*map(len, whole), channels), dtype) for name, channels in values}, whole.frames)

    def _place(self, name: str, frame: int, part: Region) -> torch.Tensor:
        _, rows, columns = part
        return self._clips[name][frame - self._frames.start, rows.start : rows.stop, columns.start : columns.stop]

    def put(self, frame: int, values: Values, held: Region, exact: Region, reusing: bool) -> None:
        """Keep the `exact` part of values that cover `held`. When `reusing`, a value that repeats is only noted."""
        for name, value in values.items():
            if reusing and self._last_serials.get(name) == value.serial:
                self._repeats.add((name, frame))
                continue
            self._last_serials[name] = value.serial
            place, tensor = self._place(name, frame, exact), value.tensor
            part = (within(exact.rows, held.rows), within(exact.columns, held.columns), slice(tensor.shape[2]))
            if tensor.is_cuda and not place.is_cuda:
                copy = copy_to_host(with_padding(tensor))
                self._arriving.append((torch.cuda.current_stream(tensor.device).record_event(), copy[part], place))
            else:
                place.copy_(tensor[part])
        self.wait(COPIES_IN_FLIGHT)

    def wait(self, leaving: int = 0) -> None:
        while len(self._arriving) > leaving:
            arrived, copy, place = self._arriving.popleft()
            arrived.synchronize()
            place.copy_(copy)

    def repeats(self, name: str, frame: int) -> bool:
        return (name, frame) in self._repeats

    def fetch(self, frame: int, values: Values, held: Region) -> None:
        """Fill values that cover `held`."""
        for name, value in values.items():
            source, target = self._place(name, frame, held), value.tensor
            if target.is_cuda and source.device.type == "cpu":
                # A copy from pageable memory would wait for all the work that is queued.
                pinned = pinned_like(with_padding(target))
                zero_padding(pinned[..., : target.shape[2]].copy_(source))
                with_padding(target).copy_(pinned, non_blocking=True)
            else:
                zero_padding(target.copy_(source))
