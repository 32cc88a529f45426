"""When `auto` leaves a convolution to cuDNN. `tacit bench conv3d` measures both sides of these rules."""

import math

import torch

from ..conv.problem import Problem
from ..conv.sm90_tiles import can_pad
from ..layout.frames import round_up
from ..routes import cudnn_serves
from ..runtime.card import Card

# With less than this for each multiprocessor, the card finishes before the host has packed and launched.
_LEAST_FLOPS_16_BIT, _LEAST_FLOPS_FP32 = 5e8, 5e7
_MOST_TAPS_OF_A_PLANE = 9
# cuDNN is itself slow on groups.
_LEAST_FILL, _LEAST_FILL_WITH_GROUPS = 0.8, 0.25
# On B200 and its kin cuDNN has tensor-core instructions that no route uses.
_GENERATIONS_BEYOND_THE_KERNELS = (10, 11)


def _fill(problem: Problem, square: int) -> float:
    """About what share of the tiles' work is not padding."""
    sides = (
        (problem.in_channels, 32),
        (problem.out_channels, 32),
        (problem.y.output, square),
        (problem.x.output, square),
    )
    return math.prod(count / round_up(count, unit) for count, unit in sides)


def why_torch_is_faster(problem: Problem, card: Card, dtype: torch.dtype) -> str | None:
    on_sm90 = card.capability == (9, 0) and dtype != torch.float32 and can_pad(problem)
    if problem.flops < card.multiprocessors * (_LEAST_FLOPS_FP32 if dtype == torch.float32 else _LEAST_FLOPS_16_BIT):
        return "it is too small to repay packing the weights"
    if problem.kernel_taps <= _MOST_TAPS_OF_A_PLANE:
        return "cuDNN is faster on pointwise and 2-D kernels"
    if _fill(problem, 8 if on_sm90 else 16) < (_LEAST_FILL if problem.groups == 1 else _LEAST_FILL_WITH_GROUPS):
        return "its frames or channels would leave too much of each tile empty"
    if problem.patch_taps == 1 and not on_sm90:
        return "the kernels reuse a patch of input only for 3x3 taps without stride or dilation"
    return None


def _fastest_route(card: Card, dtype: torch.dtype) -> str:
    if dtype not in (torch.float16, torch.bfloat16) or not card.has_tensor_cores:
        return "simt"
    return "sm90" if card.capability == (9, 0) else "sm80" if card.capability >= (8, 0) else "sm75"


def route_that_beats_stock(problem: Problem, card: Card, dtype: torch.dtype) -> str | None:
    """Against torch's conv3d as others call it, which may round fp32 to TF32. No slower route will do instead."""
    route = _fastest_route(card, dtype)
    if not cudnn_serves(card, dtype):
        # torch then unfolds the input for cuBLAS. That costs little for one tap, and cuBLAS outruns simt.
        return route if route != "simt" and problem.kernel_taps > 1 else None
    has_tf32 = dtype == torch.float32 and card.capability >= (8, 0)
    if has_tf32 or card.capability[0] in _GENERATIONS_BEYOND_THE_KERNELS or why_torch_is_faster(problem, card, dtype):
        return None
    return route
