"""Routing the products that happen inside one torch call, such as einsum, attention or a quantised layer.

A dispatch mode sees them, but slows every operation. So it is entered only around single calls that need it.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ..conv.torch_route import convolution_kind
from ..conv.unfolded import untransposed
from ..conv3d.function import conv3d
from ..gemm.failures import failed, first_served, recoverable_cause
from ..gemm.operations import linear, matmul
from ..gemm.product import product_of
from ..gemm.router import AsCalled, routed
from ..layout.tensors import PLAIN_TYPES, is_plain
from .quantised import routed_int_mm, routed_scaled_mm

RouteFor = Callable[[torch.Tensor], str]
"""The route for a product, given one of its operands."""

# In inference mode these arrive whole, and have to be taken apart.
_COMPOSITES = frozenset({
    "einsum", "tensordot", "inner", "linalg_matmul", "linalg_multi_dot", "scaled_dot_product_attention",
    "_scaled_dot_product_attention_math", "_convolution_mode", "conv1d", "conv2d", "conv3d", "conv_transpose1d",
    "conv_transpose2d", "conv_transpose3d",
})  # fmt: skip
_AXES_OF_OPERANDS = {"mm": (2, 2), "bmm": (3, 3), "mv": (2, 1), "dot": (1, 1)}
_WITH_ADDEND = {"addmm": "mm", "baddbmm": "bmm", "addmv": "mv"}
_SERVED = {
    "linear",
    "matmul",
    "convolution",
    "_int_mm",
    "_scaled_mm",
    "_scaled_mm_v2",
    *_AXES_OF_OPERANDS,
    *_WITH_ADDEND,
}
_SCALED_BY_TENSOR_OR_ROW = ([0], [1])
_AUTOCAST_KEYS = {"cpu": "AutocastCPU", "cuda": "AutocastCUDA"}


def _product(name: str, as_called: AsCalled, route: str, args: Sequence[Any], beta: Any = 1, alpha: Any = 1) -> Any:
    *addends, a, b = args
    bias = None if not addends or beta == 0 else addends[0] if beta == 1 else addends[0] * beta
    # Unlike matmul, these broadcast nothing.
    fits = (a.ndim, b.ndim) == _AXES_OF_OPERANDS[_WITH_ADDEND.get(name, name)] and a.shape[:-2] == b.shape[:-2]
    return routed(product_of(a, b, bias, alpha) if fits else None, as_called, route).result


def _convolution(as_called: AsCalled, args: Sequence[Any]) -> torch.Tensor:
    x, weight, bias, stride, padding, dilation, transposed, output_padding, groups = args
    axes = weight.ndim - 2
    stride, padding, dilation, output_padding = (
        list(sizes) * axes if len(sizes) == 1 else sizes for sizes in (stride, padding, dilation, output_padding)
    )

    def by_conv3d() -> torch.Tensor:
        operands, steps, sides = (x, weight), stride, padding
        if transposed:
            operands = untransposed(x, weight, stride, padding, dilation, output_padding, groups)
            steps, sides = [1] * axes, [0] * axes
        if axes == 1:
            image, kernel = (tensor.unsqueeze(2) for tensor in operands)
            return conv3d(image, kernel, bias, [1, *steps], [0, *sides], [1, *dilation], groups).squeeze(2)
        return conv3d(*operands, bias, steps, sides, dilation, groups)

    if not (is_plain(x) and x.is_floating_point() and x.numel()):
        return as_called()
    return first_served(convolution_kind(x), {"torch": as_called, "conv3d": by_conv3d}).result


def _scaled_product(name: str, as_called: AsCalled, args: Sequence[Any]) -> Any:
    args = [*args, *[None] * 10]
    if name == "_scaled_mm":
        a, b, scale_a, scale_b, bias, scale_result, out_dtype = args[:7]
        # Before 2.5, torch has other arguments.
        is_known = scale_result is None and all(isinstance(scale, torch.Tensor) for scale in (scale_a, scale_b))
    else:
        a, b, (scale_a, *_), recipe_a, _, (scale_b, *_), recipe_b, _, bias, out_dtype, contraction = args[:11]
        is_known = recipe_a in _SCALED_BY_TENSOR_OR_ROW and recipe_b in _SCALED_BY_TENSOR_OR_ROW and not contraction
    return routed_scaled_mm(as_called, a, b, scale_a, scale_b, bias, out_dtype) if is_known else as_called()


def _without_subclass(value: Any) -> Any:
    """Here a subclass that has no dispatch of its own is just memory."""
    is_subclass = isinstance(value, torch.Tensor) and type(value) not in PLAIN_TYPES
    return torch.Tensor._make_subclass(torch.Tensor, value) if is_subclass else value


class _Primitives(TorchDispatchMode):
    only_routes_products = True
    """Tells conv3d that this mode is no tracer."""

    def __init__(self, route_for: RouteFor) -> None:
        super().__init__()
        self._route_for = route_for
        is_off = torch._C._dispatch_tls_is_dispatch_key_excluded
        self._autocast_on = [kind for kind, key in _AUTOCAST_KEYS.items() if not is_off(key)]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Or torch imports its compiler, which takes seconds."""
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(map(_dispatches, types)):
            return NotImplemented  # The subclass goes first, and what it calls comes back here.
        kwargs = kwargs or {}
        name, _, overload = func.__name__.partition(".")
        if func.namespace != "aten":
            return func(*args, **kwargs)
        if name in _COMPOSITES:
            result = self._decomposed(func, args, kwargs)
            return func(*args, **kwargs) if result is NotImplemented else result
        if name.rstrip("_") in _SERVED and (overload == "out" or name.endswith("_")):
            options = {key: value for key, value in kwargs.items() if key != "out"}
            result = self._served(getattr(torch.ops.aten, name.rstrip("_")).default, args, options)
            out = kwargs.get("out", args[0])
            fits = "out" in kwargs or out.shape == result.shape
            if not (fits and out.dtype == result.dtype and out.device == result.device):
                return func(*args, **kwargs)  # For torch's own error.
            return (out if out.shape == result.shape else out.resize_(result.shape)).copy_(result)
        return self._served(func, args, kwargs) if overload == "default" else func(*args, **kwargs)

    def _decomposed(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """torch turns autocast off in a dispatch mode. It belongs on inside a call that has no rule of its own."""
        outer, has_rule = self._autocast_on, torch._C._dispatch_has_kernel_for_dispatch_key
        self._autocast_on = [kind for kind in outer if not has_rule(func.name(), _AUTOCAST_KEYS[kind])]
        try:
            with self, contextlib.ExitStack() as stack:
                for kind in self._autocast_on:
                    stack.enter_context(torch.autocast(kind))
                return func.decompose(*args, **kwargs)
        finally:
            self._autocast_on = outer

    def _served(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        def as_called() -> Any:
            return func(*args, **kwargs)

        name = func.__name__.partition(".")[0]
        if name not in _SERVED:
            return as_called()
        plain = [_without_subclass(value) for value in args]
        route = self._route_for(plain[0])
        # Autograd has recorded the call already.
        with torch.no_grad():
            if name in ("linear", "matmul"):
                return (linear if name == "linear" else matmul)(*plain, route=route)
            if name == "convolution":
                return _convolution(as_called, plain)
            if name == "_int_mm":
                return routed_int_mm(*plain)
            if name.startswith("_scaled_mm"):
                return _scaled_product(name, as_called, plain)
            return _product(name, as_called, route, plain, **kwargs)


def _dispatches(kind: Any) -> bool:
    return kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def _auto(operand: torch.Tensor) -> str:
    return "auto"


def opened(func: Callable[..., Any], args: Any, kwargs: dict[str, Any], route_for: RouteFor = _auto) -> Any:
    """Call `func` with every product inside it routed."""
    try:
        with _Primitives(route_for):
            return func(*args, **kwargs)
    except RuntimeError as error:
        if not recoverable_cause(error) or not any(map(_is_quantised, args)):
            raise
    # Some quantised layers call cuBLAS from compiled code of their own.
    with _Primitives(route_for):
        return func(*(value.dequantize() if _is_quantised(value) else value for value in args), **kwargs)


def _is_quantised(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and type(value).dequantize is not torch.Tensor.dequantize


def opened_on_fault(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """For calls that mostly need no cuBLAS. They are left alone until it has failed."""
    if not failed:
        try:
            return func(*args, **kwargs)
        except RuntimeError as error:
            if not recoverable_cause(error):
                raise
    return opened(func, args, kwargs)
