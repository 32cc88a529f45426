"""Which device and dtype a decode uses."""

import torch

from ..errors import InputError, first_line
from ..kernels.runtime.card import card_of
from ..log import warn_once

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


def dtype_name(dtype: torch.dtype) -> str:
    return next(name for name, known in DTYPES.items() if known == dtype)


def choose_device(device: torch.device | str | None) -> torch.device:
    """A device that exists, with its index. The default is the current GPU, if there is one."""
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, ImportError, TypeError) as error:
        cause = first_line(error).split(". ")[0]
        raise InputError(f"Cannot use the device {device!r} ({cause}). Name one that exists, such as cpu.") from error


def _has_fast_bf16(device: torch.device) -> bool:
    card = card_of(device)
    return card.has_bf16 if card else device.type == "cuda"


def choose_dtype(dtype: torch.dtype | None, device: torch.device) -> torch.dtype:
    """The default is bf16 on GPUs that have it, fp16 on other GPUs and fp32 on a CPU."""
    if dtype is None:
        return torch.float32 if device.type == "cpu" else torch.bfloat16 if _has_fast_bf16(device) else torch.float16
    if dtype not in DTYPES.values():
        raise InputError(f"Cannot compute in {dtype!r}. Use torch.bfloat16, torch.float16 or torch.float32.")
    card = card_of(device)
    if dtype == torch.bfloat16 and card and not card.has_bf16:
        warn_once(f"{card.name} has no bf16, so the VAE runs in fp16.")
        return torch.float16
    return dtype


def wider_dtype(dtype: torch.dtype, device: torch.device) -> torch.dtype | None:
    """The fastest dtype with more range, or None: bf16 already has the range of fp32."""
    if dtype != torch.float16:
        return None
    return torch.bfloat16 if _has_fast_bf16(device) else torch.float32
