"""Single-head self-attention among pixels."""

import contextlib
import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

import torch
import torch.nn.functional as F

from ...errors import InputError, OutOfMemoryError
from ..layout.frames import RUN, bytes_of
from ..runtime.card import card_of

# Queries go in blocks whose size depends on the machine alone, so that a budget cannot change the order of a sum.
_FUSED_QUERIES, _UNFUSED_QUERIES = 32768, 512
# torch's attention flags are global, so two threads would each restore what the other had set.
_flags_lock = threading.Lock()


class TooManyKeysError(InputError, OutOfMemoryError):
    """A clip or a picture that attention cannot take as a whole, in any amount of memory."""


def _without_cudnn() -> AbstractContextManager[object]:
    try:
        from torch.nn.attention import SDPBackend, sdpa_kernel
    except ImportError:  # Before 2.3, torch has no cuDNN attention to avoid.
        return contextlib.nullcontext()
    return sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])


def _is_fused(channels: int, device: torch.device) -> bool:
    """Whether torch has a kernel that never stores the scores."""
    if card := card_of(device):
        return not card.is_zluda and channels % RUN == 0 and torch.backends.cuda.mem_efficient_sdp_enabled()
    return device.type == "cpu"


def attention_scratch_bytes(pixels: int, channels: int, device: torch.device, dtype: torch.dtype) -> int:
    wide = bytes_of(torch.promote_types(dtype, torch.float32))
    if _is_fused(channels, device):
        return min(pixels, _FUSED_QUERIES) * (channels + 1) * (wide + bytes_of(dtype))
    # Keys and values widened and scaled; scores before, during and after the softmax.
    return 3 * (pixels * channels + min(pixels, _UNFUSED_QUERIES) * (pixels + channels)) * wide


def check_key_count(pixels: int, channels: int, whole_clip: bool) -> None:
    # torch's fused kernel works out a key's address in 32 bits. A frame's keys lie among its queries and values.
    most = (2**31 - 1) // (channels if whole_clip else 3 * channels)
    if pixels > most:
        subject, parts = ("clip is too long", "shorter") if whole_clip else ("picture is too large", "smaller")
        raise TooManyKeysError(
            f"The {subject} for attention over all of it, which takes {most:,} latent pixels and not {pixels:,}. "
            f"Split it into {parts} parts."
        )


def attend(
    qkv: Sequence[torch.Tensor],
    output: torch.Tensor,
    wanted: range | None = None,
    attention: Callable[..., torch.Tensor] = F.scaled_dot_product_attention,
) -> None:
    """Queries, keys and values of (N, C) -> (N, C), which may be the queries. Rows not `wanted` may be left out."""
    query, key, value = (operand[None, None] for operand in qkv)
    block = _FUSED_QUERIES if _is_fused(output.shape[1], output.device) else _UNFUSED_QUERIES
    wanted = wanted or range(len(output))
    with _flags_lock, _without_cudnn():
        for start in range(wanted.start // block * block, wanted.stop, block):
            operands = query[:, :, start : start + block], key, value
            output[start : start + block] = attention(*operands)[0, 0]
