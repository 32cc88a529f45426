"""Time, memory and error, measured the same way for every contender."""

import collections
import contextlib
import gc
import math
import statistics
import time
import traceback
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from ...comfyui.host import VAE
from ...errors import OutOfMemoryError, TacitError, first_line
from ...kernels.runtime.launch import launch_counts
from ...vae.budget import GIB
from .report import Row
from .rivals import unload_comfyui_models

Decode = Callable[[torch.Tensor], torch.Tensor]

_TURNS, _TURN_SECONDS = 5, 0.02


class Error(NamedTuple):
    """Norm of the difference over norm of the reference; and the largest single difference."""

    whole: float
    worst_frame: float
    worst_pixel: float

    def columns(self) -> Row:
        return {"whole clip": self.whole, "worst frame": self.worst_frame, "worst pixel": self.worst_pixel}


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


def seconds_each(run: Callable[[], object], calls: int) -> float:
    return seconds_of(lambda: collections.deque((run() for _ in range(calls)), maxlen=0)) / calls


def median_seconds(run: Callable[[], object], runs: int, enough_seconds: float = math.inf, fewest: int = 1) -> float:
    """Of `runs` runs, or of as few as `fewest` once they have taken `enough_seconds`."""
    seconds: list[float] = []
    while len(seconds) < (runs if sum(seconds) < enough_seconds else fewest):
        seconds.append(seconds_of(run))
    return statistics.median(seconds)


def empty_the_gpu() -> None:
    """So that the next peak counts one contender's weights and working memory, and nobody else's."""
    unload_comfyui_models()
    gc.collect()
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()


def peaks() -> dict[str, float]:
    return {
        "peak GiB": torch.cuda.max_memory_allocated() / GIB,
        "reserved GiB": torch.cuda.max_memory_reserved() / GIB,
    }


def conv_launches(launched: collections.Counter[str], counted: bool = True) -> str:
    """The evidence of which route ran."""
    names = sorted(name for name in launched if name.startswith("conv_"))
    return ", ".join(f"{launched[name]} {name}" if counted else name for name in names) or "none"


def widen_to_fp32(vae: VAE) -> contextlib.AbstractContextManager[object]:
    """For a reference. It leaves `vae` in fp32, which is far quicker than building and loading a second one."""
    vae.first_stage_model.float()
    vae.vae_dtype = torch.float32
    return torch.backends.cudnn.flags(enabled=True, allow_tf32=False)


def winograd_column(launched: collections.Counter[str]) -> Row:
    """A decode that fell back to direct convolution shows 0."""
    return {"winograd_output launches": launched["winograd_output"]}


def with_winograd_column(decode: Decode, latent: torch.Tensor) -> tuple[torch.Tensor, Row]:
    before = launch_counts.copy()
    return decode(latent), winograd_column(launch_counts - before)


def speed_columns(decode: Callable[[], tuple[torch.Tensor, Row]], runs: int, enough_seconds: float = math.inf) -> Row:
    """`decode` gives the frames, and columns that say how they were made. The last run's are kept."""
    how: dict[str, object] = {}

    def run() -> torch.Tensor:
        frames, columns = decode()
        how.update(columns)
        return frames

    return {"seconds": median_seconds(run, runs, enough_seconds), **peaks(), **how}


def error_columns(reference: torch.Tensor, decode: Decode, latent: torch.Tensor) -> Row:
    frames, launches = with_winograd_column(decode, latent)
    return {**error_against(reference, frames).columns(), **launches}


def measured_row(labels: Row, measure: Callable[..., Row], *args: object) -> Row:
    empty_the_gpu()
    try:
        return {**labels, **measure(*args)}
    except (torch.cuda.OutOfMemoryError, OutOfMemoryError):
        return {**labels, "note": "out of memory"}


def noting_failure(labels: Row, measure: Callable[..., Row], *args: object) -> dict[str, Any]:
    try:
        return {**labels, **measure(*args)}
    except Exception as error:  # The other rows are still worth having.
        return {**labels, **failure_columns(error)}


def measured_or_noted(labels: Row, measure: Callable[..., Row], *args: object) -> dict[str, Any]:
    return noting_failure(labels, measured_row, {}, measure, *args)


def failure_columns(error: Exception) -> Row:
    if isinstance(error, TacitError):
        return {"note": first_line(error)}
    traceback.print_exception(error)
    return {"note": f"{type(error).__name__}: {first_line(error)}"}


def interleaved_ms(runs: Mapping[str, Callable[[], object]]) -> dict[str, float]:
    """Median milliseconds of back-to-back calls. Rivals take turns, so that a card that heats up slows all alike."""
    for run in runs.values():
        run()
    calls = {name: math.ceil(_TURN_SECONDS / seconds_each(run, 1)) for name, run in runs.items()}
    turns = [{name: seconds_each(run, calls[name]) for name, run in runs.items()} for _ in range(_TURNS)]
    return {name: 1000 * statistics.median(turn[name] for turn in turns) for name in runs}


def extra_mib(run: Callable[[], torch.Tensor]) -> float:
    """The peak of one call, beyond what was there before and its result."""
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    result = run()
    return (torch.cuda.max_memory_allocated() - before - result.nbytes) / 2**20
