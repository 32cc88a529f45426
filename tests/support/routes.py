"""The routes that tests run over: on a GPU where it can serve them, and emulated on the CPU."""

import contextlib
from typing import NamedTuple

import pytest
import torch

from comfyui_tacit.kernels import routes
from comfyui_tacit.kernels.conv import kernel_route, pipeline_tiles
from comfyui_tacit.kernels.runtime.card import Card
from comfyui_tacit.vae.planner import plan

from .emulator import RTX_4090, emulating

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
_NAMES = {BF16: "bf16", FP16: "fp16", FP32: "fp32"}


class Way(NamedTuple):
    name: str
    device: torch.device
    dtype: torch.dtype
    shared_kib: int | None = None
    """Tiles are chosen as for a card with this much shared memory."""

    @property
    def is_emulated(self):
        return self.device == CPU and self.name != "torch"


def _param(way):
    place = "emulated" if way.is_emulated else way.device.type
    label = "-".join([way.name, _NAMES[way.dtype], place, *([f"{way.shared_kib}KiB"] if way.shared_kib else [])])
    return pytest.param(way, id=label, marks=[pytest.mark.gpu(way.name)] if way.device == GPU else [])


GPU_WAYS = [
    _param(Way(name, GPU, *rest))
    for name, *rest in [
        ("sm90", BF16), ("sm90", FP16), ("sm80", BF16), ("sm80", FP16, 100), ("sm75", FP16), ("sm75", FP16, 64),
        ("simt", FP32), ("simt", FP16), ("simt", BF16),
    ]
]  # fmt: skip
CPU_WAYS = [
    _param(Way(name, CPU, dtype)) for name, dtype in [("torch", FP32), ("sm80", BF16), ("sm75", FP16), ("simt", FP32)]
]
ONE_GPU_WAY_EACH = [_param(Way(name, GPU, FP16)) for name in routes.KERNEL_ROUTES]
WAYS = CPU_WAYS + GPU_WAYS


def _forget_tiles():
    """These caches take it that a card never changes."""
    kernels = pipeline_tiles._fitting_tile, kernel_route._variants_for, kernel_route._streaming_launch
    clips = kernel_route._clip_kernels, kernel_route._clip_launch
    for cached in (*kernels, *clips, kernel_route._method, plan.planner_for):
        cached.cache_clear()


@contextlib.contextmanager
def taking(way):
    if way.is_emulated:
        with emulating(RTX_4090 if way.name != "sm75" else Card("NVIDIA GeForce RTX 2060", (7, 5), 30)):
            yield way
    elif way.shared_kib:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Card, "shared_bytes", way.shared_kib * 1024)
            _forget_tiles()
            yield way
        _forget_tiles()
    else:
        yield way


def opened(way, layers):
    return routes.open_route(way.name, way.device, way.dtype, layers)
