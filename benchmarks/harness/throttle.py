"""Gives another card a GeForce's tensor rates, by compiling the product's kernels with one header replaced."""

import ctypes
import functools
import shutil
from pathlib import Path

import torch

from ...kernels.runtime import compiler
from ...kernels.runtime.hardware import Hardware
from ...kernels.runtime.launch import load_kernel
from .measure import interleaved_ms

_OWN_SOURCES = Path(__file__).with_name("cuda")
_CHAINS, _ROUNDS, _THREADS, _BLOCKS_PER_MULTIPROCESSOR = 8, 4096, 256, 2
_FLOPS_OF_A_PRODUCT = 2 * 16 * 8 * 16


class _RateParams(ctypes.Structure):
    _fields_ = (("words", ctypes.c_void_p), ("rounds", ctypes.c_uint32))


def copy_sources(folder: Path, throttled: bool) -> None:
    """Make `folder` hold the kernels' sources and the benchmark's own."""
    shutil.copytree(compiler.SOURCE_FOLDER, folder, dirs_exist_ok=True)
    shutil.copy(_OWN_SOURCES / "tensor_rate.cu", folder)
    if throttled:
        (folder / "mma.cuh").rename(folder / "full_rate_mma.cuh")
        shutil.copy(_OWN_SOURCES / "mma.cuh", folder)


def rate_variant(route: Hardware, half_sums: bool) -> compiler.Variant:
    defines = {"OPERANDS": 0, "TENSOR_CORES": 1, "HALF_SUMS": int(half_sums), "CHAINS": _CHAINS}
    return route.target.variant("tensor_rate", defines)


def tensor_rates(route: Hardware) -> dict[str, float]:
    """TFLOP/s of the route's instruction with fp32 sums and with fp16 sums. It needs the sources of `copy_sources`."""
    blocks = _BLOCKS_PER_MULTIPROCESSOR * torch.cuda.get_device_properties(route.device).multi_processor_count
    operands = torch.randn(blocks * _THREADS * 8, device=route.device).mul_(0.01).half()
    arguments = (blocks, 1), _THREADS, _RateParams(operands.data_ptr(), _ROUNDS)
    kernels = {name: load_kernel(rate_variant(route, name == "fp16"), route.device) for name in ("fp32", "fp16")}
    times = interleaved_ms({name: functools.partial(kernel.launch, *arguments) for name, kernel in kernels.items()})
    flops = blocks * _THREADS // 32 * _ROUNDS * _CHAINS * _FLOPS_OF_A_PRODUCT
    return {name: flops / milliseconds / 1e9 for name, milliseconds in times.items()}
