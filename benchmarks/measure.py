"""Time, memory and error, measured the same way for every contender."""

import gc
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import torch

from .rivals import unload_comfyui_models

GIB = 2**30


class Error(NamedTuple):
    """Norm of the difference over norm of the reference; and the largest single difference."""

    whole: float
    worst_frame: float
    worst_pixel: float


def error_against(reference: torch.Tensor, frames: torch.Tensor) -> Error:
    """Both are (B, F, H, W, C)."""
    reference = reference.flatten(0, 1).flatten(1).double()
    difference = frames.to(reference).reshape(reference.shape) - reference
    by_frame = difference.norm(dim=1) / reference.norm(dim=1)
    return Error(float(difference.norm() / reference.norm()), float(by_frame.max()), float(difference.abs().max()))


def seconds_of(run: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    started = time.perf_counter()
    result = run()
    torch.cuda.synchronize()
    seconds = time.perf_counter() - started
    del result  # Freeing the frames is not part of decoding them.
    return seconds


def median_seconds(run: Callable[[], object], runs: int) -> float:
    return statistics.median(seconds_of(run) for _ in range(runs))


def empty_the_gpu() -> None:
    """So that the next peak counts one contender's weights and working memory, and nobody else's."""
    unload_comfyui_models()
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()


def peaks() -> dict[str, float]:
    return {
        "peak GiB": torch.cuda.max_memory_allocated() / GIB,
        "reserved GiB": torch.cuda.max_memory_reserved() / GIB,
    }
