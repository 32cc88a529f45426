"""Every kind of matrix product, brought to one form: (B, M, K) x (B, K, N) + bias."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from ..layout.tensors import is_plain

_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
# Attention's scale, for heads of up to 1024 channels, stays on the tensor cores.
_LEAST_FP16_ALPHA = 2**-5

Multiply = Callable[[torch.Tensor, torch.Tensor, torch.Tensor | None], torch.Tensor]
"""(B, M, K), (B, K, N) and (N,) or None, at any strides -> a new contiguous (B, M, N)."""


class Product(NamedTuple):
    """alpha * a @ b + bias. The operands have two axes or more, and are not copied until a route needs them."""

    a: torch.Tensor
    b: torch.Tensor
    bias: torch.Tensor | None
    batch: tuple[int, ...]
    shape: tuple[int, ...]
    """Of the result."""
    alpha: float = 1

    @property
    def flops(self) -> int:
        return 2 * math.prod(self.shape) * self.a.shape[-1]

    @property
    def needs_fp32(self) -> bool:
        """In fp16, scaling by so small an alpha first would underflow, and scaling last could overflow."""
        return self.a.dtype == torch.float16 and 0 < abs(self.alpha) < _LEAST_FP16_ALPHA

    def in_fp32(self) -> "Product":
        return self._replace(a=self.a.float(), b=self.b.float(), bias=None if self.bias is None else self.bias.float())

    def matrices(self) -> tuple[torch.Tensor, torch.Tensor]:
        a, b = self.a, self.b
        if math.prod(b.shape[:-2]) == 1:
            return a.reshape(1, -1, a.shape[-1]), b.reshape(1, *b.shape[-2:])
        a, b = (t.expand(*self.batch, -1, -1).reshape(-1, *t.shape[-2:]) for t in (a, b))
        return a, b

    def computed_by(self, multiply: Multiply) -> torch.Tensor:
        a, b = self.matrices()
        if self.alpha == 0:  # As in BLAS, even NaN is ignored.
            a, b = torch.zeros_like(a), torch.zeros_like(b)
        # Scaling down comes first and scaling up last, so that fp16 does not overflow in between.
        early, late = (self.alpha, 1.0) if abs(self.alpha) < 1 else (1.0, self.alpha)
        fused = self.bias is not None and self.bias.shape == b.shape[-1:] == self.shape[-1:] and late == 1
        result = multiply(a if early == 1 else a * early, b, self.bias if fused else None).view(self.shape)
        if late != 1:
            result.mul_(late)
        return result if fused or self.bias is None else result.add_(self.bias)


def _broadcast(first: Sequence[int], second: Sequence[int]) -> tuple[int, ...] | None:
    if not first or not second:
        return (*first, *second)
    pairs = list(itertools.zip_longest(reversed(first), reversed(second), fillvalue=1))
    if any(x != y and 1 not in (x, y) for x, y in pairs):
        return None
    return tuple(y if x == 1 else x for x, y in reversed(pairs))


def product_of(a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor | None = None, alpha: float = 1) -> Product | None:
    """By the rules of torch.matmul. None if torch would refuse the operands, or if only torch knows their kind."""
    tensors = [a, b] if bias is None else [a, b, bias]
    if not all(is_plain(t) and t.dtype == a.dtype and t.device == a.device for t in tensors):
        return None
    if a.dtype not in _DTYPES or a.ndim == 0 or b.ndim == 0 or torch.jit.is_tracing():
        return None
    sides = (*a.shape[-2:-1], *(b.shape[-1:] if b.ndim > 1 else ()))
    a, b = a if a.ndim > 1 else a[None], b if b.ndim > 1 else b[:, None]
    batch = _broadcast(a.shape[:-2], b.shape[:-2])
    if batch is None or a.shape[-1] != b.shape[-2]:
        return None
    shape = (*batch, *sides)
    if bias is not None and _broadcast(bias.shape, shape) != shape:
        return None
    return Product(a, b, bias, batch, shape, alpha)
