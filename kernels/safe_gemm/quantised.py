"""fp8 and int8 products, free of cuBLAS's rules on shape and layout."""

from typing import Any

import torch

from ...errors import InputError, first_line
from ..gemm.failures import Attempts, Kind, first_served, recoverable_cause, unrouted
from ..gemm.operations import check_tensors, matmul
from ..gemm.router import AsCalled
from ..layout.frames import round_up
from ..layout.resize import resized
from ..layout.tensors import is_plain, without_autocast
from ..runtime.card import card_of
from ..runtime.launch import launch_counts
from ..runtime.out_of_memory import is_out_of_memory

_FP8_UNIT, _INT8_UNIT, _INT8_LEAST_ROWS = 16, 8, 17
# Some cards want more than torch checks for.
_INT8_SAFE_UNIT = 32
# 1024 x 128 x 128 = 2^24, up to which fp32 holds every integer.
_EXACT_DEPTH = 1024


def _refusal(error: Exception) -> str | None:
    """The operands were checked before, so whatever torch refuses is its own limit."""
    return recoverable_cause(error) or (None if is_out_of_memory(error) else f'torch says "{first_line(error)}"')


def _serve(kind: Kind, attempts: Attempts) -> torch.Tensor:
    with unrouted():
        served = first_served(kind, attempts, _refusal)
    launch_counts[f"gemm_{served.route}"] += 1
    return served.result


def _are_matrices_that_fit(a: torch.Tensor, b: torch.Tensor) -> bool:
    return is_plain(a) and is_plain(b) and a.ndim == b.ndim == 2 and a.shape[1] == len(b) and a.device == b.device


def _is_dense(matrix: torch.Tensor) -> bool:
    return matrix.stride() == (matrix.shape[1], 1) and matrix.data_ptr() % 16 == 0


def _dense(matrix: torch.Tensor, rows: int, columns: int) -> torch.Tensor:
    if matrix.shape == (rows, columns) and _is_dense(matrix):
        return matrix
    return resized(matrix[None], rows, columns)[0]


def _is_fp8(dtype: torch.dtype) -> bool:
    return str(dtype).startswith("torch.float8_e") and "e8m0" not in str(dtype)


def scaled_mm(
    a: torch.Tensor,
    b: torch.Tensor,
    scale_a: torch.Tensor,
    scale_b: torch.Tensor,
    bias: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> torch.Tensor:
    """As torch._scaled_mm: (a * scale_a) @ (b * scale_b) + bias, for fp8 matrices of any size and layout, on any card.

    A scale is one fp32 number, or one for each row of `a` (M, 1) or column of `b` (1, N). `out_dtype` defaults to a's.
    """
    check_tensors(a=a, b=b, scale_a=scale_a, scale_b=scale_b, bias=bias)
    if not (_is_fp8(a.dtype) and _is_fp8(b.dtype)):
        raise InputError(f"scaled_mm multiplies fp8 matrices, not {a.dtype} by {b.dtype}. Use matmul.")
    operands = (a, b, scale_a, scale_b, bias, out_dtype)
    return routed_scaled_mm(lambda: _torch_scaled_mm(*operands), *operands)


def _torch_scaled_mm(
    a: torch.Tensor, b: torch.Tensor, scale_a: torch.Tensor, scale_b: torch.Tensor, bias: Any, out_dtype: Any
) -> torch.Tensor:
    result = torch._scaled_mm(a, b, scale_a=scale_a, scale_b=scale_b, bias=bias, out_dtype=out_dtype)
    return result[0] if isinstance(result, tuple) else result  # Before 2.5, torch adds the largest value.


def routed_scaled_mm(
    as_called: AsCalled,
    a: torch.Tensor,
    b: torch.Tensor,
    scale_a: torch.Tensor,
    scale_b: torch.Tensor,
    bias: torch.Tensor | None,
    out_dtype: torch.dtype | None,
) -> torch.Tensor:
    if not (_are_matrices_that_fit(a, b) and _is_fp8(a.dtype) and _is_fp8(b.dtype)):
        return as_called()
    (rows, depth), columns, dtype = a.shape, b.shape[1], out_dtype or a.dtype
    scales = ((scale_a, (rows, 1)), (scale_b, (1, columns)))
    if not (
        all(s.dtype == torch.float32 and (s.numel() == 1 or s.shape == shape) for s, shape in scales)
        and all(t is None or t.device == a.device for t in (scale_a, scale_b, bias))
        and (bias is None or bias.numel() == columns)
        and dtype.is_floating_point
    ):
        return as_called()  # A mistake, or scales by block.
    by_row = scale_a.numel() != 1 or scale_b.numel() != 1

    def padded() -> torch.Tensor:
        wide, deep = round_up(columns, _FP8_UNIT), round_up(depth, _FP8_UNIT)
        result = _torch_scaled_mm(
            _dense(a, rows, deep),
            _dense(b.T, wide, deep).T,
            _dense(scale_a.reshape(-1, 1).expand(rows, 1), rows, 1) if by_row else scale_a.reshape(()),
            _dense(scale_b.reshape(1, -1).expand(1, columns), 1, wide) if by_row else scale_b.reshape(()),
            None if bias is None else _dense(bias.reshape(1, -1), 1, wide)[0],
            dtype,
        )
        return _dense(result, rows, columns)

    def dequantised() -> torch.Tensor:
        # Both hold every fp8 value and every sum of their products, which fp16 does not.
        card = card_of(a.device)
        work = torch.bfloat16 if dtype == torch.bfloat16 and card and card.has_bf16 else torch.float32
        with without_autocast(a.device):
            sums = matmul(a.to(work), b.to(work)).float()
        sums.mul_(scale_a.reshape(-1, 1)).mul_(scale_b.reshape(1, -1))
        if bias is not None:
            sums.add_(bias.reshape(-1).float())
        return (sums.clamp_(torch.finfo(dtype).min, torch.finfo(dtype).max) if _is_fp8(dtype) else sums).to(dtype)

    if rows * columns * depth == 0:
        return dequantised()
    conforms = depth % _FP8_UNIT == columns % _FP8_UNIT == 0 and _is_dense(a) and _is_dense(b.T)
    conforms &= not by_row or all(s.shape == shape and s.is_contiguous() for s, shape in scales)
    traits = [f"by {b.dtype}", f"to {dtype}", *["scaled by row"] * by_row]
    traits += [] if bias is None else [f"with a {bias.dtype} bias"]
    first = {"torch": as_called} if conforms else {"padded": padded}
    return _serve(Kind(a.device, a.dtype, "products", tuple(traits)), {**first, "dequantised": dequantised})


def int_mm(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """As torch._int_mm: the exact int32 product of int8 matrices, of any size and layout, on any device."""
    check_tensors(a=a, b=b)
    if not a.dtype == b.dtype == torch.int8:
        raise InputError(f"int_mm multiplies int8 matrices, not {a.dtype} by {b.dtype}. Convert them, or use matmul.")
    return routed_int_mm(a, b)


def routed_int_mm(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    by_torch = getattr(torch, "_int_mm", None)  # From 2.1 on.
    if not (_are_matrices_that_fit(a, b) and a.dtype == b.dtype == torch.int8):
        return (by_torch or torch.mm)(a, b)
    (rows, depth), columns = a.shape, b.shape[1]

    def in_fp32() -> torch.Tensor:
        sums = a.new_zeros(rows, columns, dtype=torch.int32)
        with without_autocast(a.device):
            for left, right in zip(a.split(_EXACT_DEPTH, dim=1), b.split(_EXACT_DEPTH), strict=True):
                sums += matmul(left.float(), right.float()).int()
        return sums

    if by_torch is None or rows * columns * depth == 0:
        return in_fp32()

    def padded() -> torch.Tensor:
        tall, wide, deep = (round_up(size, _INT8_SAFE_UNIT) for size in (rows, columns, depth))
        return _dense(by_torch(_dense(a, tall, deep), _dense(b.T, wide, deep).T), rows, columns)

    # cuBLAS promises int8 only for a column-major b.
    conforms = rows >= _INT8_LEAST_ROWS and depth % _INT8_UNIT == columns % _INT8_UNIT == 0
    conforms &= _is_dense(a) and _is_dense(b.T)
    as_it_is = {"torch": lambda: by_torch(a, b)} if conforms else {}
    # Before 2.6, torch's product silently overflows on a CPU without VNNI.
    may_overflow = a.device.type == "cpu" and torch.__version__ < "2.6"
    in_int8 = {} if may_overflow else {**as_it_is, "padded": padded}
    return _serve(Kind(a.device, a.dtype, "products"), {**in_int8, "dequantised": in_fp32})
