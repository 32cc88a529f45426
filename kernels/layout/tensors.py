"""What torch's own operations do for a tensor unasked, and our kernels have to do by hand."""

import contextlib
from typing import Any

import torch

PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
is_compiling = getattr(getattr(torch, "compiler", None), "is_compiling", lambda: False)


def is_plain(tensor: Any) -> bool:
    """Whether it is dense memory that holds its own values: no subclass, and not being traced."""
    if type(tensor) not in PLAIN_TYPES or tensor.layout != torch.strided or tensor.is_nested:
        return False
    try:
        tensor.data_ptr()
    except RuntimeError:  # Inside vmap, for one.
        return False
    return not (tensor.is_meta or tensor.is_neg()) and torch.autograd.forward_ad.unpack_dual(tensor).tangent is None


def as_autocast_wants(tensor: torch.Tensor) -> torch.Tensor:
    kind = tensor.device.type
    if kind not in ("cpu", "cuda") or tensor.dtype == torch.float64:
        return tensor
    if hasattr(torch, "get_autocast_dtype"):
        return tensor.to(torch.get_autocast_dtype(kind)) if torch.is_autocast_enabled(kind) else tensor
    # Before torch 2.4.
    if kind == "cpu":
        return tensor.to(torch.get_autocast_cpu_dtype()) if torch.is_autocast_cpu_enabled() else tensor
    return tensor.to(torch.get_autocast_gpu_dtype()) if torch.is_autocast_enabled() else tensor


def without_autocast(device: torch.device) -> contextlib.AbstractContextManager[object]:
    return torch.autocast(device.type, enabled=False) if device.type in ("cpu", "cuda") else contextlib.nullcontext()
