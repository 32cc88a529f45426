"""Hands finished parts to their destination while the GPU works on the next ones."""

import collections
from collections.abc import Callable, Generator, Iterable
from typing import NamedTuple

import torch

from ..planner.section import OUTPUT_BUFFERS
from .engine import ResultPart
from .memory import copy_to_host


class FinishedPart(NamedTuple):
    item: int
    part: ResultPart
    total: torch.Tensor
    """The sum of the pixels before clamping. It is finite only if they all were."""


class _Transfer(NamedTuple):
    source: FinishedPart
    """Held until the copy ends, or the allocator would reuse its memory."""
    copy: FinishedPart
    done: torch.cuda.Event

    def wait(self, meanwhile: Callable[[], bool] | None) -> FinishedPart:
        while meanwhile and not self.done.query() and meanwhile():
            pass
        self.done.synchronize()
        return self.copy


def copied_out(
    queued: Iterable[FinishedPart | None],
    device: torch.device,
    to_host: bool,
    meanwhile: Callable[[], bool] | None = None,
) -> Generator[FinishedPart | None, None, None]:
    """Yield each part once it is complete, and each None after all that came before it.

    With `to_host`, a GPU's pixels arrive in pinned memory. Copy them out and drop them: torch then reuses the same few
    buffers as a ring. While the host would have to wait, it calls `meanwhile` until that returns False.
    """
    if device.type != "cuda":
        yield from queued
        return

    copy_stream = torch.cuda.Stream(device)
    transfers: collections.deque[_Transfer] = collections.deque()

    def start(source: FinishedPart) -> _Transfer:
        item, part, total = source
        copy_stream.wait_stream(torch.cuda.current_stream(device))
        with torch.cuda.stream(copy_stream):
            pixels = copy_to_host(part.pixels) if to_host else part.pixels
            copy = FinishedPart(item, part._replace(pixels=pixels), copy_to_host(total))
        return _Transfer(source, copy, copy_stream.record_event())

    try:
        for finished in queued:
            if finished:
                transfers.append(start(finished))
            # The engine fills one more output buffer before this loop runs again.
            while len(transfers) > (OUTPUT_BUFFERS - 1 if finished else 0):
                yield transfers.popleft().wait(meanwhile)
            if not finished:
                yield None
        while transfers:
            yield transfers.popleft().wait(meanwhile)
    finally:
        copy_stream.synchronize()
        transfers.clear()
