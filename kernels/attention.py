"""Single-head self-attention among the pixels of one frame."""

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

_BACKENDS_WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def attend(qkv: torch.Tensor) -> torch.Tensor:
    """(H, W, 3 * C) queries, keys and values -> (H, W, C)."""
    height, width, _ = qkv.shape
    query, key, value = qkv.reshape(1, 1, height * width, -1).chunk(3, dim=-1)
    with sdpa_kernel(_BACKENDS_WITHOUT_CUDNN):
        return F.scaled_dot_product_attention(query, key, value).reshape(height, width, -1)
