"""The public floating-point products. On a healthy machine a small or aligned one goes straight to torch."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from ...errors import InputError
from ..layout.tensors import PLAIN_TYPES, as_autocast_wants, is_plain
from .failures import Served, explained, failed, recoverable_cause
from .padding import LEAST_FLOPS, describe_padding, plainly_needs_no_padding
from .product import Product, product_of
from .router import routed

_LEAST_MULTIPLICATIONS = LEAST_FLOPS // 2


class GemmReport(NamedTuple):
    route: str
    reason: str
    """Why `auto` did not leave the product to torch."""
    padding: str


def matmul(a: torch.Tensor, b: torch.Tensor, *, route: str = "auto") -> torch.Tensor:
    """As torch.matmul. `auto` takes the fastest route that works; a forced route that cannot serve raises."""
    if route == "auto" and not failed:
        try:
            rows_of_a = a.shape[-2] if a.ndim > 1 else 1
            columns_of_b = b.shape[-1] if b.ndim > 1 else 1
            is_small = a.numel() * columns_of_b < _LEAST_MULTIPLICATIONS > b.numel() * rows_of_a
            if is_small or plainly_needs_no_padding(a, b):
                return torch.matmul(a, b)
        except (AttributeError, IndexError):
            pass  # Explained below.
        except RuntimeError as error:
            # The test above fails on a nested or sparse tensor, which has no sizes or strides.
            if not recoverable_cause(error) and is_plain(a) and is_plain(b):
                raise
    return _routed_matmul(a, b, route)[0].result


def linear(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None, *, route: str = "auto"
) -> torch.Tensor:
    """As torch.nn.functional.linear, on the routes of `matmul`."""
    if route == "auto" and not failed:
        try:
            if x.numel() * weight.shape[0] < _LEAST_MULTIPLICATIONS or plainly_needs_no_padding(x, weight):
                return F.linear(x, weight, bias)
        except (AttributeError, IndexError, TypeError):
            pass  # Explained below.
        except RuntimeError as error:
            if not recoverable_cause(error) and is_plain(x) and is_plain(weight):
                raise
    return _routed_linear(x, weight, bias, route)[0].result


def matmul_with_report(
    a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor | None = None, *, route: str = "auto"
) -> tuple[torch.Tensor, GemmReport]:
    """a @ b + bias."""
    if bias is not None and b.ndim == 2:
        served, product = _routed_linear(a, b.T, bias, route)
    else:
        served, product = _routed_matmul(a, b, route, bias)
    padded = served.route == "padded"
    reason = explained(served.failures) or ("padding pays" if padded and route == "auto" else "")
    return served.result, GemmReport(served.route, reason, describe_padding(product) if padded and product else "none")


def check_tensors(**operands: Any) -> None:
    for name, operand in operands.items():
        if not isinstance(operand, torch.Tensor) and not (name == "bias" and operand is None):
            raise InputError(f"{name} must be a torch tensor, not a {type(operand).__name__}.")


def _as_computed(tensor: torch.Tensor) -> torch.Tensor:
    may_be_cast = torch._C._is_any_autocast_enabled() and tensor.is_floating_point() and is_plain(tensor)
    return as_autocast_wants(tensor) if may_be_cast else tensor


def _routed_matmul(
    a: torch.Tensor, b: torch.Tensor, route: str, bias: torch.Tensor | None = None
) -> tuple[Served, Product | None]:
    check_tensors(a=a, b=b, bias=bias)
    a, b = _as_computed(a), _as_computed(b)
    product = product_of(a, b, bias)
    return routed(product, lambda: a @ b if bias is None else (a @ b).add_(bias), route), product


def _routed_linear(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, route: str
) -> tuple[Served, Product | None]:
    check_tensors(x=x, weight=weight, bias=bias)
    x, weight, bias = _as_computed(x), _as_computed(weight), None if bias is None else _as_computed(bias)
    product = product_of(x, weight.t(), bias) if weight.ndim <= 2 and type(weight) in PLAIN_TYPES else None
    return routed(product, lambda: F.linear(x, weight, bias), route), product
