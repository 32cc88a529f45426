"""Loading compiled kernels on a device and launching them on torch's stream."""

import collections
import ctypes

import torch

from ...errors import RouteError
from .compiler import Variant, compile_all, cubin_of
from .cupy_import import cupy_cuda
from .once import Once

_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8  # CUfunction_attribute
_OUT_OF_MEMORY = 2  # CUresult
_SHARED_BYTES_WITHOUT_ASKING = 48 * 1024
MAX_GRID_HEIGHT = 65535

launch_counts: collections.Counter[str] = collections.Counter()
"""Launches by kernel name since the process started: the evidence of which route ran."""


def fields(kind: type, names: str) -> list[tuple[str, type]]:
    """For the ctypes structure that is a kernel's argument."""
    return [(name, kind) for name in names.split()]


class Kernel:
    """A variant loaded on one device. It takes one argument, a structure passed by value."""

    def __init__(self, variant: Variant, device: torch.device) -> None:
        self._variant = variant
        self._driver = driver = cupy_cuda().driver
        code = cubin_of(variant)
        try:
            with torch.cuda.device(device):
                # Makes torch's context current on this thread, which the driver's calls rely on.
                torch.cuda.synchronize()
                self._function = driver.moduleGetFunction(driver.moduleLoadData(code), variant.name)
                if variant.shared_bytes > _SHARED_BYTES_WITHOUT_ASKING:
                    driver.funcSetAttribute(self._function, _MAX_DYNAMIC_SHARED_SIZE_BYTES, variant.shared_bytes)
                self._context, self._index = driver.ctxGetCurrent(), torch.cuda.current_device()
        except driver.CUDADriverError as error:
            raise self._explained("load", error) from error

    def launch(self, grid: tuple[int, int], threads: int, params: ctypes.Structure) -> None:
        # A tiled decode launches thousands of times a second, so the usual case skips torch's slow wrappers.
        if torch.cuda.current_device() != self._index:
            with torch.cuda.device(self._index):
                self.launch(grid, threads, params)
            return
        arguments = ctypes.c_void_p(ctypes.addressof(params))
        try:
            # torch binds a new thread to the context only when it first needs to.
            self._driver.ctxSetCurrent(self._context)
            self._driver.launchKernel(
                self._function, *grid, 1, threads, 1, 1, self._variant.shared_bytes,
                torch._C._cuda_getCurrentRawStream(self._index), ctypes.addressof(arguments), 0,
            )  # fmt: skip
        except self._driver.CUDADriverError as error:
            raise self._explained("launch", error) from error
        launch_counts[self._variant.name] += 1

    def _explained(self, action: str, error: Exception) -> Exception:
        message = f"the driver could not {action} {self._variant.name} ({error})"
        # A full card is no verdict on the route.
        if getattr(error, "status", None) == _OUT_OF_MEMORY:
            return torch.cuda.OutOfMemoryError(message)
        return RouteError(f"{message}. Restart, and update the NVIDIA driver if it happens again")


@Once
def load_kernel(variant: Variant, device: torch.device) -> Kernel:
    return Kernel(variant, device)


@Once
def load_all(variants: frozenset[Variant], device: torch.device) -> None:
    """Compiles on several cores."""
    compile_all(variants)
    for variant in variants:
        load_kernel(variant, device)
