"""Padding operands so that cuBLAS can use its fast kernels, and the rule for when that pays."""

import math

import torch

from ...errors import UnsuitedRouteError
from ..layout.frames import round_up
from ..layout.resize import resized
from ..runtime.card import card_of
from .product import Multiply, Product

ALIGNED = 16
"""The alignment, in bytes, that cuBLAS's fast kernels need."""
_CACHE_LINE_BYTES = 128
# From this many elements on, rounding up to whole cache lines adds at most 6 % of work.
_LONG_SIDE = 1024

LEAST_FLOPS = 2**35
"""A smaller product is over, even misaligned, before the host has launched the copies."""
# How much work must stand against each byte that the copies move. Even sizes slow cuBLAS less than odd ones.
_LEAST_FLOPS_PER_BYTE_ODD, _LEAST_FLOPS_PER_BYTE_EVEN = 64, 192


def _is_column_major(matrices: torch.Tensor) -> bool:
    *_, row_stride, column_stride = matrices.stride()
    return row_stride == 1 and column_stride != 1


def _alignment(matrices: torch.Tensor) -> int:
    """The bytes, up to 16, that divide the address and the length of every run of neighbouring elements."""
    sizes, strides = list(matrices.shape), list(matrices.stride())
    run = -2 if strides[-2] == 1 and strides[-1] != 1 else -1
    length, _ = sizes.pop(run), strides.pop(run)
    elements = math.gcd(length, *[stride for size, stride in zip(sizes, strides, strict=True) if size > 1])
    return math.gcd(ALIGNED, matrices.data_ptr(), elements * matrices.element_size())


def alignment_of(product: Product) -> int:
    result_row = product.b.shape[-1] * product.b.element_size()
    return math.gcd(_alignment(product.a), _alignment(product.b), result_row)


def plainly_needs_no_padding(a: torch.Tensor, b: torch.Tensor) -> bool:
    """A quick test that most large products pass, for `b` stored either way. False says nothing."""
    if a.element_size() != 2 and not torch._C._is_any_autocast_enabled():
        return True
    strides = [stride for stride in (*a.stride(), *b.stride()) if stride != 1]
    rows = a.shape[-2:-1] if a.stride(-1) != 1 else ()
    return math.gcd(*rows, *b.shape[-2:], *strides, a.storage_offset(), b.storage_offset()) % 8 == 0


def _padded_side(size: int, element_bytes: int) -> int:
    if size * element_bytes % ALIGNED == 0:
        return size
    return round_up(size, (_CACHE_LINE_BYTES if size >= _LONG_SIDE else ALIGNED) // element_bytes)


def padded_sizes(a: torch.Tensor, b: torch.Tensor) -> tuple[int, int, int]:
    """M, N and K."""
    rows, columns, depth = (_padded_side(size, a.element_size()) for size in (a.shape[-2], b.shape[-1], a.shape[-1]))
    return rows if _is_column_major(a) else a.shape[-2], columns, depth


def _needs_copy(matrices: torch.Tensor, rows: int, columns: int) -> bool:
    return matrices.shape[-2:] != (rows, columns) or _alignment(matrices) < ALIGNED


def _has_tensor_cores(device: torch.device) -> bool:
    card = card_of(device)
    return card is not None and card.has_tensor_cores


def padding_pays(product: Product, alignment: int) -> bool:
    """Only tensor cores need aligned operands to be fast, and only 16-bit products use them."""
    a, b = product.a, product.b
    if alignment == ALIGNED or product.flops < LEAST_FLOPS or a.element_size() != 2 or not _has_tensor_cores(a.device):
        return False
    rows, columns, depth = padded_sizes(a, b)
    copied = (
        a.numel() * _needs_copy(a, rows, depth)
        + b.numel() * _needs_copy(b, depth, columns)
        + math.prod(product.shape) * ((rows, columns) != (a.shape[-2], b.shape[-1]))
    )
    least = _LEAST_FLOPS_PER_BYTE_ODD if alignment == a.element_size() else _LEAST_FLOPS_PER_BYTE_EVEN
    return product.flops >= least * 2 * copied * a.element_size()


def weight_merits_padding(out_features: int, in_features: int, element_bytes: int) -> bool:
    """Whether a layer's products would be padded, given enough rows. fp8 needs it at any size."""
    misaligned = any(size * min(element_bytes, 2) % ALIGNED for size in (out_features, in_features))
    return misaligned and (element_bytes == 1 or min(out_features, in_features) >= 2 * _LEAST_FLOPS_PER_BYTE_ODD)


def _aligned(matrices: torch.Tensor, rows: int, columns: int) -> torch.Tensor:
    if not _needs_copy(matrices, rows, columns):
        return matrices
    distinct = matrices[:1] if matrices.stride(0) == 0 else matrices
    copy = resized(distinct.mT, columns, rows).mT if _is_column_major(matrices) else resized(distinct, rows, columns)
    return copy.expand(len(matrices), -1, -1)


def with_padding(multiply: Multiply) -> Multiply:
    def padded(a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        if a.element_size() > 4:
            raise UnsuitedRouteError(f"it does not pad {a.dtype}")
        rows, columns, depth = padded_sizes(a, b)
        if bias is not None:
            bias = _aligned(bias[None, None], 1, columns)[0, 0]
        result = multiply(_aligned(a, rows, depth), _aligned(b, depth, columns), bias)
        wanted = (a.shape[1], b.shape[2])
        return result if result.shape[1:] == wanted else resized(result, *wanted)

    return padded


def describe_padding(product: Product) -> str:
    a, b = product.matrices()
    sides = zip("MNK", (a.shape[1], b.shape[2], a.shape[2]), padded_sizes(a, b), strict=True)
    grown = ", ".join(f"{name} {size} -> {padded}" for name, size, padded in sides if padded != size)
    return grown or ("none" if alignment_of(product) == ALIGNED else "a misaligned view was copied")
