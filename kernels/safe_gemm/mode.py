"""`safe_gemm()`: sends torch's own functions through the router."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from ..gemm.operations import linear, matmul
from ..gemm.router import check_gemm_route_name
from ..layout.tensors import PLAIN_TYPES, is_compiling
from .primitives import RouteFor, opened, opened_on_fault


def _named(owners: tuple[Any, ...], names: str) -> frozenset[Any]:
    """Those that this version of torch has."""
    return frozenset(getattr(owner, name) for owner in owners for name in names.split() if hasattr(owner, name))


_PLAIN_OR_NONE = (*PLAIN_TYPES, type(None))
_DIRECT: dict[Any, Callable[..., torch.Tensor]] = {
    F.linear: linear,
    torch.matmul: matmul,
    torch.Tensor.matmul: matmul,
    torch.Tensor.__matmul__: matmul,
}
_PRODUCTS = _named(
    (torch, torch.Tensor, torch.linalg, F),
    "linear matmul __matmul__ __rmatmul__ mm bmm mv dot addmm addmm_ baddbmm baddbmm_ addmv addmv_ einsum tensordot "
    "inner multi_dot _int_mm _scaled_mm _scaled_mm_v2",
)
_ATTENTION = _named((F,), "scaled_dot_product_attention multi_head_attention_forward")
_CONVOLUTIONS = _named((torch,), "conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d convolution")
_ROUTED = _PRODUCTS | _ATTENTION | _CONVOLUTIONS


def _is_only_tagged(value: Any) -> bool:
    """Whether it is of a tensor subclass that changes nothing about torch's functions."""
    handler = getattr(getattr(value, "__torch_function__", None), "__func__", None)
    return type(value) is not torch.Tensor and handler is vars(torch.Tensor)["__torch_function__"].__func__


class _Routing(TorchFunctionMode):
    def __init__(self, route_for: RouteFor) -> None:
        super().__init__()
        self.route_for = route_for

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_compiling() or func not in _ROUTED:
            return func(*args, **kwargs)
        # A quantised tensor reports a plain dtype and is missing from `types`.
        if func in _DIRECT and len(args) > 1 and not kwargs and all(type(value) in _PLAIN_OR_NONE for value in args):
            return _DIRECT[func](*args, route=self.route_for(args[0]))
        tags = [type(value) for value in args if _is_only_tagged(value)]
        if not tags:
            return self._open(func, args, kwargs)
        # An older torch cannot give the result its subclass while the call is open.
        with torch._C.DisableTorchFunctionSubclass():
            result = self._open(func, args, kwargs)
        return result.as_subclass(tags[0]) if type(result) is torch.Tensor else result

    def _open(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func in _CONVOLUTIONS or (
            func in _ATTENTION and self.route_for(args[0] if args else kwargs["query"]) == "auto"
        ):
            return opened_on_fault(func, args, kwargs)
        return opened(func, args, kwargs, self.route_for)


_thread = threading.local()


@contextlib.contextmanager
def routing(route_for: RouteFor) -> Iterator[None]:
    """A thread has one mode at most. An inner block only changes its route, so no call is routed twice."""
    mode: _Routing | None = getattr(_thread, "mode", None)
    if mode is None:
        with _Routing(route_for) as _thread.mode:
            try:
                yield
            finally:
                _thread.mode = None
    else:
        outer, mode.route_for = mode.route_for, route_for
        try:
            yield
        finally:
            mode.route_for = outer


def safe_gemm(route: str = "auto") -> contextlib.AbstractContextManager[None]:
    """Within the block, and on this thread, torch's matrix products go through the router."""
    check_gemm_route_name(route)
    return routing(lambda operand: route)
