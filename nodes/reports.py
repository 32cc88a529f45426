"""The text that nodes return beside their results."""

from typing import Any

import torch

from ..vae.devices import DTYPES, dtype_name


def describe(tensor: torch.Tensor) -> str:
    """Such as "1x16x8x32x32 fp16"."""
    dtype = dtype_name(tensor.dtype) if tensor.dtype in DTYPES.values() else str(tensor.dtype).removeprefix("torch.")
    return f"{'x'.join(map(str, tensor.shape)) or 'scalar'} {dtype}"


def with_report(*results: Any, report: str) -> dict[str, Any]:
    """A node's return value, where `report` is the last output and also goes into the host's history."""
    return {"ui": {"text": [report]}, "result": (*results, report)}
