"""The last route, which needs neither cuBLAS nor CuPy.

A row of a @ b is the sum of b's rows, weighted by a row of a. That is what torch's embedding_bag computes, in one of
torch's own kernels, and without the M x K x N tensor that multiplying and then summing would write.
"""

import itertools

import torch
import torch.nn.functional as F

_MAX_SIDE = 2048
_MAX_BLOCK_ELEMENTS = 2**23
"""Of each operand and the result. Working memory is about six such blocks in fp32: 200 MiB."""


def _slices(size: int, step: int) -> list[slice]:
    return [slice(start, start + step) for start in range(0, size, step)]


def _block_product(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    items, rows, depth = a.shape
    wide = torch.promote_types(a.dtype, torch.float32)
    rows_of_b = torch.arange(items * depth, dtype=torch.int32, device=a.device).view(items, 1, depth)
    starts = torch.arange(0, a.numel(), depth, dtype=torch.int32, device=a.device)
    weights, table = (t.to(wide, memory_format=torch.contiguous_format).contiguous() for t in (a, b))
    sums = F.embedding_bag(
        rows_of_b.expand_as(a).flatten(), table.flatten(0, 1), starts, mode="sum", per_sample_weights=weights.flatten()
    )
    return sums.view(items, rows, -1)


def gathered_product(a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    (items, rows, depth), columns = a.shape, b.shape[2]
    block_depth, block_columns = min(depth, _MAX_SIDE), min(columns, _MAX_SIDE)
    block_rows = min(rows, _MAX_BLOCK_ELEMENTS // max(block_depth, block_columns))
    largest = max(block_rows * block_depth, block_depth * block_columns, block_rows * block_columns)
    blocks = (
        _slices(items, _MAX_BLOCK_ELEMENTS // largest),
        _slices(rows, block_rows),
        _slices(columns, block_columns),
    )

    result = a.new_empty(items, rows, columns)
    for i, m, n in itertools.product(*blocks):
        parts = (_block_product(a[i, m, k], b[i, k, n]) for k in _slices(depth, block_depth))
        sums = next(parts)
        for part in parts:
            sums += part
        result[i, m, n] = sums if bias is None else sums.add_(bias[n])
    return result
