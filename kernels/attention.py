"""Single-head self-attention among the pixels of one frame."""

import contextlib
from contextlib import AbstractContextManager

import torch
import torch.nn.functional as F

from .safe_gemm.primitives import opened_on_fault


def _without_cudnn() -> AbstractContextManager[object]:
    try:
        from torch.nn.attention import SDPBackend, sdpa_kernel
    except ImportError:  # Before 2.3, torch has no cuDNN attention to avoid.
        return contextlib.nullcontext()
    return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])


def attend(qkv: torch.Tensor) -> torch.Tensor:
    """(H, W, 3 * C) queries, keys and values -> (H, W, C)."""
    height, width, _ = qkv.shape
    query, key, value = qkv.reshape(1, 1, height * width, -1).chunk(3, dim=-1)
    with _without_cudnn():
        return opened_on_fault(F.scaled_dot_product_attention, (query, key, value), {}).reshape(height, width, -1)
