"""The text that nodes return beside their results."""

import time
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from ..vae.devices import DTYPES, dtype_name

Result = TypeVar("Result")


def describe(tensor: torch.Tensor) -> str:
    """Such as "1x16x8x32x32 fp16"."""
    dtype = dtype_name(tensor.dtype) if tensor.dtype in DTYPES.values() else str(tensor.dtype).removeprefix("torch.")
    return f"{'x'.join(map(str, tensor.shape)) or 'scalar'} {dtype}"


def with_report(*results: Any, report: str) -> dict[str, Any]:
    """A node's return value, where `report` is the last output and also goes into the host's history."""
    return {"ui": {"text": [report]}, "result": (*results, report)}


def timed(run: Callable[[], Result], device: torch.device) -> tuple[Result, float]:
    """The result, and the seconds that it took."""
    on_a_card = device.type == "cuda"
    if on_a_card:
        run()  # The first call may compile and self-test the kernels.
        torch.cuda.synchronize(device)
    started = time.perf_counter()
    result = run()
    if on_a_card:
        torch.cuda.synchronize(device)
    elif device.type != "cpu":
        torch.zeros(1, device=device).item()  # Waits for the queue on any kind of device.
    return result, time.perf_counter() - started
