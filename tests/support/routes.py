"""The routes that tests run over: on a GPU where it can serve them, and emulated on the CPU."""

import contextlib
from typing import NamedTuple

import pytest
import torch

from comfyui_tacit.kernels import routes
from comfyui_tacit.kernels.runtime import trust
from comfyui_tacit.kernels.runtime.card import Card, card_of

from .emulator import RTX_4090, emulating

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
RTX_3060 = Card("GeForce RTX 3060", (8, 6), 28)
_NAMES = {BF16: "bf16", FP16: "fp16", FP32: "fp32"}


class Way(NamedTuple):
    name: str
    device: torch.device
    dtype: torch.dtype
    card: str | None = None
    """For TACIT_CARD."""

    @property
    def is_emulated(self):
        return self.device == CPU and self.name != "torch"


def _param(way):
    place = "emulated" if way.is_emulated else way.device.type
    label = "-".join([way.name, _NAMES[way.dtype], place, *([way.card.replace(" ", "")] if way.card else [])])
    return pytest.param(way, id=label, marks=[pytest.mark.gpu(way.name)] if way.device == GPU else [])


GPU_WAYS = [
    _param(Way(name, GPU, *rest))
    for name, *rest in [
        ("sm90", BF16), ("sm90", FP16), ("sm80", BF16), ("sm80", BF16, "RTX 4090"), ("sm80", FP16, "RTX 4090"),
        ("sm75", FP16), ("sm75", FP16, "RTX 2060"),
        ("simt", FP32), ("simt", FP16), ("simt", BF16),
    ]
]  # fmt: skip
CPU_WAYS = [
    _param(Way(name, CPU, dtype)) for name, dtype in [("torch", FP32), ("sm80", BF16), ("sm75", FP16), ("simt", FP32)]
]
ONE_GPU_WAY_EACH = [_param(Way(name, GPU, FP16)) for name in routes.KERNEL_ROUTES]
WAYS = CPU_WAYS + GPU_WAYS
GEFORCE_WAYS = CPU_WAYS[1:3] + [way for way in GPU_WAYS if way.values[0].card]


@contextlib.contextmanager
def as_card(name):
    """The real card, as TACIT_CARD makes it look."""

    def forget():
        card_of.cache_clear()
        trust._tested.forget()

    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("TACIT_CARD", name)
            forget()
            yield
    finally:
        forget()


@contextlib.contextmanager
def taking(way):
    if way.is_emulated:
        with emulating(RTX_4090 if way.name != "sm75" else Card("NVIDIA GeForce RTX 2060", (7, 5), 30)):
            yield way
    elif way.card:
        with as_card(way.card):
            yield way
    else:
        yield way


def opened(way, layers):
    return routes.open_route(way.name, way.device, way.dtype, layers)
