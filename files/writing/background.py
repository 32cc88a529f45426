"""Compresses pictures on other threads, while the caller decodes the next ones."""

import collections
import os
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from .planes import Picture

_WAITING_BYTES, _MOST_WAITING, _FEWEST_WAITING = 256 * 2**20, 64, 2


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def write_in_background(
    pictures: Iterable[Picture], write: Callable[[int, list[np.ndarray]], None], threads: int = 1
) -> None:
    """Calls `write(index, planes)` for each; in order, with one thread. No call outlasts this one or a failure."""
    waiting: collections.deque[Future[None]] = collections.deque()
    has_failed = False

    def write_one(index: int, picture: Picture) -> None:
        nonlocal has_failed
        try:
            if not has_failed:
                write(index, picture.arrays())
        except BaseException:
            has_failed = True
            raise

    pool = ThreadPoolExecutor(threads, "tacit-writer")
    try:
        for index, picture in enumerate(pictures):
            limit = min(_MOST_WAITING, max(_FEWEST_WAITING, _WAITING_BYTES // picture.nbytes))
            while waiting and (len(waiting) >= limit or waiting[0].done()):
                waiting.popleft().result()
            waiting.append(pool.submit(write_one, index, picture))
        for future in waiting:
            future.result()
    finally:
        pool.shutdown(cancel_futures=True)
