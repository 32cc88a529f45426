"""A broken cuBLAS: imitated on the CPU beneath every way of calling torch, and for real on a GPU."""

import contextlib
import functools
import subprocess
import sys
import warnings
from pathlib import Path
from typing import NamedTuple

import torch

from comfyui_tacit.benchmarks.harness.cublas_shim import can_break_cublas, environment_with_broken_cublas
from comfyui_tacit.kernels.gemm.failures import failed
from comfyui_tacit.kernels.runtime.launch import launch_counts
from comfyui_tacit.kernels.safe_gemm.cublas_check import cublas_fails_on

from .checks import skip_outside_ci

NOT_SUPPORTED = "CUDA error: CUBLAS_STATUS_NOT_SUPPORTED when calling `cublasSgemm( handle, opa, opb, m, n, k)`"
_PRODUCTS = (
    "mm",
    "addmm",
    "bmm",
    "baddbmm",
    "addmm_",
    "addmv",
    "addmv_",
    "dot",
    "_int_mm",
    "_scaled_mm",
    "_scaled_mm_v2",
)


class Call(NamedTuple):
    name: str
    operands: tuple

    @property
    def dtype(self):
        return self.operands[0].dtype


def forget_failures():
    failed.clear()
    cublas_fails_on.cache_clear()


@contextlib.contextmanager
def failing_cublas(when=lambda call: True, message=NOT_SUPPORTED, convolutions=False):
    """CPU products for which `when` holds raise. Yields the calls that did. float64 works, for references."""
    refused = []

    def kernel(name, *args, **kwargs):
        call = Call(name, tuple(value for value in args if isinstance(value, torch.Tensor)))
        is_empty = not all(operand.numel() for operand in call.operands)
        if name == "_convolution" or (call.dtype != torch.float64 and not is_empty and when(call)):
            refused.append(call)
            raise RuntimeError(message)
        if name == "dot":  # Its form with `out` comes back here.
            return (args[0] * args[1]).sum()
        given = [value for value in (*args, *kwargs.values()) if isinstance(value, torch.dtype)]
        out = args[0].new_empty(0, dtype=torch.int32 if name == "_int_mm" else next(iter(given), call.dtype))
        return getattr(torch.ops.aten, name.rstrip("_")).out(*args, **kwargs, out=args[0] if name[-1] == "_" else out)

    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # That a kernel is being replaced.
        for name in (*_PRODUCTS, *["_convolution"] * convolutions):
            if hasattr(torch.ops.aten, name):
                library.impl(name, functools.partial(kernel, name), "CPU")
    forget_failures()
    try:
        yield refused
    finally:
        getattr(library, "_destroy", lambda: None)()
        del library
        forget_failures()


@contextlib.contextmanager
def routes_taken(prefix="gemm_"):
    """Yields a set that holds, after the block, the routes on which it multiplied."""
    before, routes = launch_counts.copy(), set()
    yield routes
    routes.update(name.removeprefix(prefix) for name in launch_counts - before if name.startswith(prefix))


@contextlib.contextmanager
def with_real_broken_cublas(folder, statement, without_cupy=False):
    """Runs `statement` in a Python whose every cuBLAS product fails, while the block runs."""
    if not can_break_cublas():
        skip_outside_ci("needs Linux and gcc")
    environment, log = environment_with_broken_cublas(folder), folder / "log.txt"
    code = [
        f"import sys; sys.path.insert(0, {str(Path(__file__).parents[1])!r})",
        *["sys.modules['cupy'] = None"] * without_cupy,
        "import conftest, torch; torch.backends.cudnn.enabled = False",
        statement,
    ]
    with log.open("wb") as output:
        command = [sys.executable, "-u", "-c", "\n".join(code)]
        process = subprocess.Popen(command, cwd=folder, env=environment, stdout=output, stderr=subprocess.STDOUT)
    try:
        yield
        process.wait(timeout=600)
    finally:
        process.kill()
        print(log.read_text(errors="replace"))
    assert process.returncode == 0, "the captured output says why"
