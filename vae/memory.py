"""Refusing a result that memory cannot hold."""

import contextlib
import math
from pathlib import Path

import torch

from ..errors import OutOfMemoryError
from ..kernels.frames import bytes_of

_MEMINFO, _CGROUP = Path("/proc/meminfo"), Path("/sys/fs/cgroup")
# For cgroup v2 and v1: the file with a container's limit, and the statistic that counts what it cannot reclaim.
_CONTAINER_LIMITS = (("memory.max", "anon"), ("memory/memory.limit_in_bytes", "total_rss"))


class ResultTooLargeError(OutOfMemoryError):
    """Frames that do not fit where they are to be collected, whichever decoder makes them."""


def new_result(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """An empty tensor that can really be filled. Linux grants more than it has, and kills the process later."""
    size = math.prod(shape) * bytes_of(dtype)
    if device.type != "cpu" or size <= _free_host_bytes():
        with contextlib.suppress(RuntimeError):
            return torch.empty(shape, dtype=dtype, device=device)
    raise ResultTooLargeError(
        f"The decoded frames need {size / 2**30:.1f} GiB {'of RAM' if device.type == 'cpu' else f'on {device}'}, "
        "and that much is not free. Stream them to a file instead, with the node VAE Decode to Video File, "
        "`tacit decode` or Decoder.stream."
    )


def _free_host_bytes() -> float:
    """Free RAM and swap on Linux. Elsewhere swap grows on demand, so only the allocation itself can tell."""
    try:
        kibibytes = _statistics(_MEMINFO)
        ram, swap = kibibytes["MemAvailable"] * 1024, kibibytes["SwapFree"] * 1024
    except (OSError, LookupError):
        return math.inf
    for limit_name, used in _CONTAINER_LIMITS:
        limit = _CGROUP / limit_name
        with contextlib.suppress(OSError, LookupError, ValueError):  # No limit reads "max".
            ram = min(ram, int(limit.read_text()) - _statistics(limit.with_name("memory.stat"))[used])
    return ram + swap


def _statistics(path: Path) -> dict[str, int]:
    rows = map(str.split, path.read_text().splitlines())
    return {row[0].rstrip(":"): int(row[1]) for row in rows if row[1:] and row[1].isdigit()}
