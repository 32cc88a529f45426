"""The order in which a product tries its routes."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ...errors import InputError, UnsuitedRouteError
from ..runtime.launch import launch_counts
from .failures import Kind, Served, first_served, forced, unrouted
from .gather import gathered_product
from .padding import ALIGNED, alignment_of, padding_pays, with_padding
from .product import Multiply, Product, product_of
from .routes import GEMM_ROUTES, trusted_gemm

GEMM_ROUTE_NAMES = ("auto", *GEMM_ROUTES, "torch", "padded")

AsCalled = Callable[[], torch.Tensor]
"""The caller's own call to torch."""


def _auto_routes(product: Product, misaligned: bool, pays: bool) -> Iterator[str]:
    if pays:
        yield "padded"
    yield "torch"
    if misaligned and not pays:
        yield "padded"
    if product.bias is not None:
        yield "unfused"
    yield from GEMM_ROUTES
    yield "gather"


def _cublas(a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    if bias is None:
        return torch.bmm(a, b) if len(a) > 1 else torch.mm(a[0], b[0])[None]
    return torch.baddbmm(bias, a, b) if len(a) > 1 else torch.addmm(bias, a[0], b[0])[None]


def _unfused(a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    """torch gives a product with a bias to cuBLASLt, and one without to cuBLAS."""
    result = _cublas(a, b, None)
    return result if bias is None else result.add_(bias)


def _multiply_on(name: str, product: Product, pays: bool) -> Multiply:
    if name in GEMM_ROUTES:
        return trusted_gemm(name, product.a.device, product.a.dtype).product
    if name == "unfused":
        return with_padding(_unfused) if pays else _unfused
    return with_padding(_cublas) if name == "padded" else gathered_product


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, multiply: Multiply, a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor | None
    ) -> torch.Tensor:
        ctx.save_for_backward(a, b)
        # Autograd forbids changing a view that is made in here.
        return multiply(a, b, bias).detach()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        def times(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
            return routed(product_of(left, right), lambda: left @ right, "auto").result

        (a, b), (_, for_a, for_b, for_bias) = ctx.saved_tensors, ctx.needs_input_grad
        return (
            None,
            times(grad, b.mT) if for_a else None,
            times(a.mT, grad) if for_b else None,
            grad.sum((0, 1)) if for_bias else None,
        )


def _run(name: str, product: Product, as_called: AsCalled, pays: bool) -> torch.Tensor:
    if name == "torch":
        result = as_called()
    elif product.needs_fp32:
        return _run(name, product.in_fp32(), as_called, pays).half()
    else:
        multiply = _multiply_on(name, product, pays)
        if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in product[:3]):
            multiply = functools.partial(_Differentiable.apply, multiply)
        try:
            result = product.computed_by(multiply)
        except torch.cuda.OutOfMemoryError:
            if pays and name == "padded":
                raise UnsuitedRouteError("there is no room for the padded copies") from None
            raise
    # The kernels count their own launches.
    if name not in GEMM_ROUTES:
        launch_counts[f"gemm_{name}"] += 1
    return result


def _kind_of(product: Product, misaligned: bool) -> Kind:
    a, b = product.a, product.b
    traits = {
        "batched": b.ndim > 2,
        "with a bias": product.bias is not None,
        "misaligned": misaligned,
        "with a vector": 1 in (a.numel() // a.shape[-1], b.shape[-1]),
    }
    return Kind(a.device, a.dtype, "products", tuple(trait for trait, holds in traits.items() if holds))


def check_gemm_route_name(name: str) -> None:
    if name not in GEMM_ROUTE_NAMES:
        raise InputError(f"There is no route {name!r}. Choose one of: {', '.join(GEMM_ROUTE_NAMES)}.")


def routed(product: Product | None, as_called: AsCalled, route: str) -> Served:
    """Without a `product` the call is torch's alone, and so is the error if it is a wrong one."""
    check_gemm_route_name(route)
    if product is None:
        result = as_called()
        if route not in ("auto", "torch"):
            raise UnsuitedRouteError(
                f"Route {route} cannot run: it multiplies plain, dense floating-point tensors only. Use route auto."
            )
        return Served(result, "torch", {})
    with unrouted():
        if product.flops == 0:  # torch does not call cuBLAS for these.
            return Served(as_called(), "torch", {})
        if route != "auto":
            return forced(route, product.a.device, lambda: _run(route, product, as_called, pays=False))
        alignment = alignment_of(product)
        misaligned, pays = alignment < ALIGNED, padding_pays(product, alignment)
        names = _auto_routes(product, misaligned, pays)
        attempts = {name: functools.partial(_run, name, product, as_called, pays) for name in names}
        return first_served(_kind_of(product, misaligned), attempts)
