"""Hands finished pieces to their destination while the GPU works on the next ones."""

import collections
from collections.abc import Generator, Iterable
from typing import NamedTuple

import torch

from ..planner.section import PARCELS
from .engine import Piece


class Delivery(NamedTuple):
    item: int
    piece: Piece
    total: torch.Tensor
    """The sum of the pixels before clamping. It is finite only if they all were."""


class _Transfer(NamedTuple):
    source: Delivery
    """Held until the copy ends, or the allocator would reuse its memory."""
    copy: Delivery
    done: torch.cuda.Event

    def wait(self) -> Delivery:
        self.done.synchronize()
        return self.copy


def deliver(
    queued: Iterable[Delivery | None], device: torch.device, to_host: bool
) -> Generator[Delivery | None, None, None]:
    """Yield each delivery once it is complete, and each None after all that came before it.

    With `to_host`, a GPU's pixels arrive in pinned memory. Copy them out and drop them: torch then reuses the same few
    buffers as a ring.
    """
    if device.type != "cuda":
        yield from queued
        return

    copy_stream = torch.cuda.Stream(device)
    transfers: collections.deque[_Transfer] = collections.deque()

    def start(source: Delivery) -> _Transfer:
        item, piece, total = source
        copy_stream.wait_stream(torch.cuda.current_stream(device))
        with torch.cuda.stream(copy_stream):
            pixels = piece.pixels.to("cpu", non_blocking=True) if to_host else piece.pixels
            copy = Delivery(item, piece._replace(pixels=pixels), total.to("cpu", non_blocking=True))
        return _Transfer(source, copy, copy_stream.record_event())

    try:
        for delivery in queued:
            if delivery:
                transfers.append(start(delivery))
            # The engine fills one more parcel before this loop runs again.
            while len(transfers) > (PARCELS - 1 if delivery else 0):
                yield transfers.popleft().wait()
            if not delivery:
                yield None
        while transfers:
            yield transfers.popleft().wait()
    finally:
        copy_stream.synchronize()
        transfers.clear()
