"""Row pairs for a bare convolution. No norm bounds its operands, so they are measured."""

import dataclasses

from ...errors import RouteError
from ...log import warn_once
from ..conv.arithmetic import fits_fp16, magnitudes_of
from ..conv.kernel_route import KernelRoute
from ..routes import check_arithmetic
from .arguments import Call


def with_fastest_arithmetic(kernels: KernelRoute, call: Call) -> Call:
    """`call` itself where the direct algorithm is the fastest, or the operands do not fit fp16."""
    arithmetic = kernels.fastest_arithmetic(call.problem, fits_fp16=True)
    if not (arithmetic.row_pairs and call.x.numel()):
        return call
    if not fits_fp16(magnitudes_of(call.x, dim=1), call.weight):
        return call
    problem = dataclasses.replace(call.problem, arithmetic=arithmetic)
    try:
        kernels.prepare_clip(problem)
        check_arithmetic(kernels, arithmetic)
    except RouteError as reason:
        warn_once(f"Convolving by the direct algorithm, since row pairs cannot run: {reason}.")
        return call
    return call._replace(problem=problem)
