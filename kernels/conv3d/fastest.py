"""Row pairs for a bare convolution. No norm bounds its operands, so they are measured."""

import dataclasses

import torch

from ...errors import RouteError
from ...log import warn_once
from ..conv.arithmetic import Magnitudes, fits_fp16
from ..conv.kernel_route import KernelRoute
from ..routes import check_arithmetic
from .arguments import Call


def _magnitudes(values: torch.Tensor, dim: int | tuple[int, ...]) -> Magnitudes:
    """The faintest vector other than zero stands for all, since it may be all that a part of the result is made of."""
    lengths = torch.linalg.vector_norm(values, dim=dim)
    is_zero = torch.linalg.vector_norm(values, torch.inf, dim=dim) == 0
    faintest = float(lengths.masked_fill(is_zero, torch.inf).min())
    return Magnitudes(float(lengths.max()), faintest / (values.numel() / lengths.numel()) ** 0.5)


def with_fastest_arithmetic(kernels: KernelRoute, call: Call) -> Call:
    """`call` itself where the direct algorithm is the fastest, or the operands do not fit fp16."""
    arithmetic = kernels.fastest_arithmetic(call.problem, fits_fp16=True)
    if not (arithmetic.row_pairs and call.x.numel() and call.weight.numel()):
        return call
    pixels = _magnitudes(call.x.unflatten(1, (call.problem.groups, -1)), dim=2)
    if not fits_fp16(pixels, _magnitudes(call.weight, dim=(1, 2, 3, 4)), call.problem.time.taps):
        return call
    problem = dataclasses.replace(call.problem, arithmetic=arithmetic)
    try:
        kernels.prepare_clip(problem)
        check_arithmetic(kernels, arithmetic)
    except RouteError as reason:
        warn_once(f"Convolving by the direct algorithm, since row pairs cannot run: {reason}.")
        return call
    return call._replace(problem=problem)
