"""Hands finished chunks to their destination while the GPU works on the next ones."""

import collections
from collections.abc import Generator, Iterable
from typing import NamedTuple

import torch

CHUNKS_AHEAD = 3
"""How far the GPU's queue runs ahead of the caller: enough to hide the host's copy, and short enough for Cancel."""


class Chunk(NamedTuple):
    pixels: torch.Tensor
    total: torch.Tensor
    """The sum of the pixels before clamping. It is finite only if they all were."""


class _Transfer(NamedTuple):
    source: Chunk
    """Held until the copy ends, or the allocator would reuse its memory."""
    copy: Chunk
    done: torch.cuda.Event

    def wait(self) -> Chunk:
        self.done.synchronize()
        return self.copy


def deliver(chunks: Iterable[Chunk], device: torch.device, to_host: bool) -> Generator[Chunk, None, None]:
    """Yield each chunk once it is complete. With `to_host`, a GPU's pixels arrive in pinned memory.

    Copy pinned pixels out and drop them: torch then reuses the same few buffers as a ring.
    """
    if device.type != "cuda":
        yield from chunks
        return

    copy_stream = torch.cuda.Stream(device)
    transfers: collections.deque[_Transfer] = collections.deque()
    try:
        for chunk in chunks:
            copy_stream.wait_stream(torch.cuda.current_stream(device))
            with torch.cuda.stream(copy_stream):
                pixels = chunk.pixels.to("cpu", non_blocking=True) if to_host else chunk.pixels
                copy = Chunk(pixels, chunk.total.to("cpu", non_blocking=True))
            transfers.append(_Transfer(chunk, copy, copy_stream.record_event()))
            if len(transfers) > CHUNKS_AHEAD:
                yield transfers.popleft().wait()
        while transfers:
            yield transfers.popleft().wait()
    finally:
        copy_stream.synchronize()
        transfers.clear()
