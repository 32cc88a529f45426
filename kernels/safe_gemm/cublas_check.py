"""Whether torch's own products work on a device. Each reaches cuBLAS through another entry point."""

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F

from ..gemm.failures import recoverable_cause, unrouted
from ..runtime.card import card_of

_SIDE = 32
CALLS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "plain": lambda ones: ones @ ones,
    "with a bias": lambda ones: F.linear(ones, ones, ones[0] * 0),
    "batched": lambda ones: torch.bmm(ones.repeat(2, 1, 1), ones.repeat(2, 1, 1)),
    "with a vector": lambda ones: ones @ ones[0],
}


def dtypes_on(device: torch.device) -> tuple[torch.dtype, ...]:
    card = card_of(device)
    return (torch.float32, torch.float16, *([torch.bfloat16] if card is None or card.has_bf16 else []))


def gives_known_answer(call: str, device: torch.device, dtype: torch.dtype) -> bool:
    """Raises whatever torch does."""
    with unrouted():
        return bool((CALLS[call](torch.ones(_SIDE, _SIDE, device=device, dtype=dtype)).cpu().float() == _SIDE).all())


@functools.cache
def cublas_fails_on(device: torch.device) -> bool:
    for dtype in dtypes_on(device):
        for call in CALLS:
            try:
                gives_known_answer(call, device, dtype)
            except RuntimeError as error:
                # An old torch has no fp16 products on a CPU, which says nothing about cuBLAS.
                if recoverable_cause(error):
                    return True
    return False
