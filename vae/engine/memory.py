"""How much memory is free, and allocations that are refused where it cannot hold them."""

import contextlib
import math
import sys
from pathlib import Path

import psutil
import torch

from ...errors import OutOfMemoryError
from ...kernels.layout.frames import bytes_of

CPU = torch.device("cpu")

_MEMINFO, _CGROUP = Path("/proc/meminfo"), Path("/sys/fs/cgroup")
# For cgroup v2 and v1: the file with a container's limit, and the statistic that counts what it cannot reclaim.
_CONTAINER_LIMITS = (("memory.max", "anon"), ("memory/memory.limit_in_bytes", "total_rss"))


class ResultTooLargeError(OutOfMemoryError):
    """Frames that do not fit where they are to be kept, whatever the budget."""


def plain_empty(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """It can be written whether or not inference mode is on, which may change between the chunks of a stream."""
    with torch.inference_mode(False):
        return torch.empty(shape, dtype=dtype, device=device)


def pinned_like(tensor: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
    """Host memory that a card copies while it computes. Windows has little, and ordinary memory is only slower."""
    try:
        return torch.empty_like(tensor, dtype=dtype, device="cpu", pin_memory=True)
    except RuntimeError:
        return torch.empty_like(tensor, dtype=dtype, device="cpu")


def copy_to_host(tensor: torch.Tensor) -> torch.Tensor:
    """Whole once the current stream gets that far. `Tensor.to` would fail where no more memory can be pinned."""
    return pinned_like(tensor).copy_(tensor, non_blocking=True)


def _fillable(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, beside: int = 0) -> torch.Tensor | None:
    """Linux grants more than it has, and kills the process later."""
    if device.type != "cpu" or math.prod(shape) * bytes_of(dtype) + beside <= _most_host_bytes():
        with contextlib.suppress(RuntimeError):
            return plain_empty(shape, dtype, device)
    return None


def new_result(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, pinned: int = 0) -> torch.Tensor:
    """A result in RAM has to leave room for the `pinned` bytes that it arrives through."""
    beside = pinned if device.type == "cpu" else 0
    if (result := _fillable(shape, dtype, device, beside)) is None:
        raise ResultTooLargeError(
            f"The decoded frames need {(math.prod(shape) * bytes_of(dtype) + beside) / 2**30:.1f} GiB "
            f"{'of RAM' if device.type == 'cpu' else f'on {device}'}, and that much is not free. Stream them to a "
            "file instead, with the node VAE Decode to Video File, `tacit decode` or Autoencoder.stream."
        )
    return result


def new_buffer(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    """Host memory in which tiles wait."""
    if (buffer := _fillable(shape, dtype, CPU)) is None:
        raise OutOfMemoryError(
            f"Working in tiles needs another {math.prod(shape) * bytes_of(dtype) / 2**30:.1f} GiB of RAM, and that "
            "much is not free. Close other programs, or raise the VRAM budget."
        )
    return buffer


def _left_to_the_driver(total: int) -> int:
    """For kernels that are still to load, and for the desktop. Windows moves a nearly full card's memory to RAM."""
    mebibytes = 256 if sys.platform != "win32" else 700 if total > 15 * 2**30 else 600
    return mebibytes * 2**20


def free_bytes(device: torch.device) -> float:
    """What torch could still allocate there. It is infinite where nothing tells."""
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        allocated, reserved = _held_by_torch(device)
        fraction = getattr(torch.cuda, "get_per_process_memory_fraction", lambda _: 1.0)(device)
        return min(free + reserved - _left_to_the_driver(total), fraction * total) - allocated
    if device.type == "mps" and hasattr(torch.mps, "recommended_max_memory"):
        return torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
    return _free_host_bytes() if device.type == "cpu" else math.inf


def release_cache_beyond(spare: float, device: torch.device) -> None:
    """Blocks that torch keeps for reuse fill the card as much as those in use."""
    if device.type == "cuda":
        allocated, reserved = _held_by_torch(device)
        if reserved - allocated > spare:
            torch.cuda.empty_cache()


def _held_by_torch(device: torch.device) -> tuple[int, int]:
    """In use, and with the cache. torch's functions for these each flatten and sort all its statistics."""
    statistics = torch.cuda.memory_stats_as_nested_dict(device)
    return statistics["allocated_bytes"]["all"]["current"], statistics["reserved_bytes"]["all"]["current"]


def _most_host_bytes() -> float:
    """What is worth trying. Off Linux swap grows on demand, so only more than all the RAM and free swap is hopeless."""
    if _MEMINFO.exists():
        return _free_host_bytes()
    try:
        return psutil.virtual_memory().total + psutil.swap_memory().free
    except (RuntimeError, OSError):  # Windows, with its performance counters turned off.
        return math.inf


def _free_host_bytes() -> float:
    """On Linux, with free swap and within a container's limit."""
    try:
        kibibytes = _statistics(_MEMINFO)
        ram, swap = kibibytes["MemAvailable"] * 1024, kibibytes["SwapFree"] * 1024
    except (OSError, LookupError):
        return psutil.virtual_memory().available
    for limit_name, used in _CONTAINER_LIMITS:
        limit = _CGROUP / limit_name
        with contextlib.suppress(OSError, LookupError, ValueError):  # No limit reads "max".
            ram = min(ram, int(limit.read_text()) - _statistics(limit.with_name("memory.stat"))[used])
    return ram + swap


def _statistics(path: Path) -> dict[str, int]:
    rows = map(str.split, path.read_text().splitlines())
    return {row[0].rstrip(":"): int(row[1]) for row in rows if row[1:] and row[1].isdigit()}
