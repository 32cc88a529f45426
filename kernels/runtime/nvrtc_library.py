"""Finds the NVRTC that came with torch, so that nobody needs a CUDA toolkit.

CuPy 13 asks the system's loader for NVRTC by name, and the loader does not look inside wheels. CuPy 14 does look, but
takes the newest CUDA it finds, which the driver may be too old for. Both use a library that is already loaded.
"""

import contextlib
import ctypes
import sys
from collections.abc import Iterator
from pathlib import Path

import torch

from ...environment import major


def _folders(cuda_major: int) -> Iterator[Path]:
    # Windows wheels of torch, and older Linux ones, hold NVRTC themselves. The others depend on NVIDIA's wheel.
    yield Path(torch.__file__).parent / "lib"
    for packages in sys.path:
        for wheel in (f"cu{cuda_major}", "cuda_nvrtc"):
            for folder in ("lib", "bin", "bin/x86_64"):
                yield Path(packages, "nvidia", wheel, folder)


def find_nvrtc(cuda: str) -> list[Path]:
    """NVRTC's built-ins and NVRTC, in the order to load them. Empty if no wheel holds the NVRTC of this CUDA."""
    cuda_major = major(cuda)
    if sys.platform == "win32":
        compiler, builtins = f"nvrtc64_{cuda_major}?_0.dll", f"nvrtc-builtins64_{cuda_major}*.dll"
    else:
        compiler, builtins = f"libnvrtc.so.{cuda_major}*", f"libnvrtc-builtins.so.{cuda_major}*"
    for folder in _folders(cuda_major):
        if found := sorted(folder.glob(compiler)):
            return [*sorted(folder.glob(builtins)), found[0]]
    return []


def preload_nvrtc(cuda: str) -> None:
    # NVRTC opens its built-ins by name at the first compilation, and not every release looks in its own folder.
    for path in find_nvrtc(cuda):
        # CuPy may still find a toolkit's copy, and reports the failure if it does not.
        with contextlib.suppress(OSError):
            ctypes.CDLL(str(path))
