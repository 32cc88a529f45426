"""A convolution as routed matrix products, for when torch's own goes to a broken cuBLAS."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F

from ..gemm.operations import linear, matmul

_MAX_UNFOLDED_ELEMENTS = 2**24


def _padded(x: torch.Tensor, pairs: Sequence[tuple[int, int]]) -> torch.Tensor:
    sides = [side for pair in reversed(pairs) for side in pair]
    return F.pad(x, sides) if any(sides) else x


def _fill(output: torch.Tensor, windows: torch.Tensor, filters: torch.Tensor, bias: torch.Tensor | None) -> None:
    """output (batch, *places, O) from windows (batch, *places, C, *taps) and filters (groups, O / groups, depth)."""
    places = output.shape[:-1]
    if windows.numel() > _MAX_UNFOLDED_ELEMENTS and max(places) > 1:
        axis = places.index(max(places))
        half = places[axis] // 2
        for part in ((axis, 0, half), (axis, half, places[axis] - half)):
            _fill(output.narrow(*part), windows.narrow(*part), filters, bias)
        return
    rows = windows.reshape(math.prod(places), len(filters), filters.shape[2])
    if len(filters) == 1:
        output.copy_(linear(rows[:, 0], filters[0], bias).view(output.shape))
    else:
        sums = matmul(rows.transpose(0, 1), filters.mT).transpose(0, 1).reshape(output.shape)
        output.copy_(sums if bias is None else sums + bias)


def convolve_unfolded(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
) -> torch.Tensor:
    """As torch's convolution of a batch, with one stride, padding and dilation for each axis."""
    windows = _padded(x, [(side, side) for side in padding])
    for axis, (taps, step, gap) in enumerate(zip(weight.shape[2:], stride, dilation, strict=True), start=2):
        windows = windows.unfold(axis, (taps - 1) * gap + 1, step)[..., ::gap]
    places = windows.shape[2 : x.ndim]
    if x.stride(1) == 1 and not x.is_contiguous():
        output = x.new_empty(len(x), *places, len(weight)).movedim(-1, 1)
    else:
        output = x.new_empty(len(x), len(weight), *places)
    filters = weight.reshape(groups, len(weight) // groups, -1)
    _fill(output.movedim(1, -1), windows.movedim(1, x.ndim - 1), filters, bias)
    return output


def untransposed(
    x: torch.Tensor,
    weight: torch.Tensor,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    output_padding: Sequence[int],
    groups: int,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The input and weight with which a convolution of stride 1 and no padding equals the transposed one."""
    spread = x.new_zeros(*x.shape[:2], *((size - 1) * step + 1 for size, step in zip(x.shape[2:], stride, strict=True)))
    spread[tuple(slice(None, None, step) for step in (1, 1, *stride))] = x
    reaches = [(taps - 1) * gap - side for taps, gap, side in zip(weight.shape[2:], dilation, padding, strict=True)]
    pairs = [(reach, reach + extra) for reach, extra in zip(reaches, output_padding, strict=True)]
    flipped = weight.flip(list(range(2, weight.ndim))).unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1)
    return _padded(spread, pairs), flipped
