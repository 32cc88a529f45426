"""Loading compiled kernels on a device and launching them on torch's stream."""

import collections
import ctypes
import functools

import torch

from ..errors import RouteError
from .compiler import Variant, cubin_of
from .cupy_import import cupy_cuda

_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8  # CUfunction_attribute

launch_counts: collections.Counter[str] = collections.Counter()
"""Launches by kernel name since the process started: the evidence of which route ran."""


class Kernel:
    """A variant loaded on one device. It takes one argument, a structure passed by value."""

    def __init__(self, variant: Variant, device: torch.device) -> None:
        self._variant, self._device = variant, device
        self._driver = cupy_cuda().driver
        cubin = cubin_of(variant)
        try:
            with torch.cuda.device(device):
                # Makes torch's context current on this thread, which the driver's calls rely on.
                torch.cuda.synchronize()
                self._function = self._driver.moduleGetFunction(self._driver.moduleLoadData(cubin), variant.name)
                self._driver.funcSetAttribute(self._function, _MAX_DYNAMIC_SHARED_SIZE_BYTES, variant.shared_bytes)
                self._context = self._driver.ctxGetCurrent()
        except self._driver.CUDADriverError as error:
            raise RouteError(f"the driver could not load {variant.name} ({error}). Update the NVIDIA driver") from error

    def launch(self, grid: tuple[int, int], threads: int, params: ctypes.Structure) -> None:
        arguments = ctypes.c_void_p(ctypes.addressof(params))
        with torch.cuda.device(self._device):
            # torch binds a new thread to the context only when it first needs to.
            self._driver.ctxSetCurrent(self._context)
            stream = torch.cuda.current_stream().cuda_stream
            self._driver.launchKernel(
                self._function, *grid, 1, threads, 1, 1, self._variant.shared_bytes, stream,
                ctypes.addressof(arguments), 0,
            )  # fmt: skip
        launch_counts[self._variant.name] += 1


@functools.cache
def load_kernel(variant: Variant, device: torch.device) -> Kernel:
    return Kernel(variant, device)
