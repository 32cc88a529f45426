"""The loader: which routes a device can be trusted with, and how `auto` steps down through them."""

from collections.abc import Callable, Iterable, Sequence

import torch

from ..errors import InputError, RouteError, UnsuitedRouteError
from ..log import warn_once
from . import self_test
from .conv.arithmetic import Arithmetic
from .conv.fused_attention import FusedAttention
from .conv.kernel_route import KernelRoute
from .conv.layer import ConvLayer
from .conv.method import ConvRoute
from .conv.pipeline import SimtRoute, Sm75Route, Sm80Route
from .conv.sm90 import Sm90Route
from .conv.torch_route import TorchRoute, has_cudnn
from .conv.winograd import Winograd
from .conv.winograd_sizes import TRANSFORMED_DTYPE
from .gemm.routes import trusted_gemm
from .runtime.card import Card, card_of
from .runtime.fallback import Outcome, first_working, forced_route_error
from .runtime.once import Once
from .runtime.trust import SKIP_VARIABLE, skipped_routes, trusted

KERNEL_ROUTES: dict[str, type[KernelRoute]] = {
    route.name: route for route in (Sm90Route, Sm80Route, Sm75Route, SimtRoute)
}
"""Fastest first."""
ROUTE_NAMES = ("auto", *KERNEL_ROUTES, "torch")


def check_route_name(name: str) -> None:
    if name not in ROUTE_NAMES:
        raise InputError(f"There is no route {name!r}. Choose one of: {', '.join(ROUTE_NAMES)}.")


def trusted_route(
    name: str, device: torch.device, dtype: torch.dtype, ahead: Callable[[KernelRoute], object] | None = None
) -> KernelRoute:
    return trusted(KERNEL_ROUTES[name], device, dtype, self_test.check_known_answer, ahead)


@Once
def check_arithmetic(route: KernelRoute, arithmetic: Arithmetic) -> None:
    """Raise RouteError unless the route's kernel for it passes its self-test."""
    route.prepare_methods([route.self_test_method(arithmetic)])
    self_test.check_known_answer(route, arithmetic)


@Once
def check_attention(route: KernelRoute, attention: FusedAttention) -> None:
    self_test.check_attention(route, attention)


@Once
def trusted_winograd(route: ConvRoute) -> Winograd:
    """Once it has passed its self-test. A RouteError says why not, as a clause."""
    if not isinstance(route, KernelRoute) or not route.tensor_cores:
        raise UnsuitedRouteError(f"it needs 16-bit weights and a tensor-core route, and this is route {route.name}")
    trusted_gemm(route.name, route.device, TRANSFORMED_DTYPE)
    winograd = Winograd(route)
    self_test.check_winograd(winograd)
    return winograd


def cudnn_serves(card: Card, dtype: torch.dtype) -> bool:
    return has_cudnn() and not card.is_zluda and (dtype != torch.bfloat16 or card.has_bf16)


def _auto_candidates(device: torch.device, dtype: torch.dtype) -> list[str]:
    for name in sorted(skipped_routes() - KERNEL_ROUTES.keys()):
        warn_once(f"{SKIP_VARIABLE} cannot skip {name!r}. It takes {', '.join(KERNEL_ROUTES)}.")
    card = card_of(device)
    cudnn_outruns_simt = card and card.has_tensor_cores and dtype != torch.float32 and cudnn_serves(card, dtype)
    return [name for name in KERNEL_ROUTES if name != "simt" or not cudnn_outruns_simt]


def first_prepared(
    names: Iterable[str], device: torch.device, dtype: torch.dtype, prepare: Callable[[KernelRoute], object]
) -> Outcome[KernelRoute]:
    """`prepare` may run twice, first on a route that is still untested, so it must launch nothing."""
    return first_working(names, lambda name: _prepared(name, device, dtype, prepare))


def _prepared(
    name: str, device: torch.device, dtype: torch.dtype, prepare: Callable[[KernelRoute], object]
) -> KernelRoute:
    route = trusted_route(name, device, dtype, ahead=prepare)
    prepare(route)
    return route


def first_ready(
    name: str, device: torch.device, dtype: torch.dtype, prepare: Callable[[KernelRoute], object]
) -> KernelRoute | None:
    """The route on which `prepare` succeeds, or None for torch. Only `auto` steps down; a forced route raises."""
    check_route_name(name)
    if name == "torch" or (name == "auto" and device.type != "cuda"):
        return None
    if name == "auto":
        outcome = first_prepared(_auto_candidates(device, dtype), device, dtype, prepare)
        _explain_step_down(outcome)
        return outcome.result
    try:
        return _prepared(name, device, dtype, prepare)
    except RouteError as reason:
        raise forced_route_error(name, reason) from reason


def _explain_step_down(outcome: Outcome[KernelRoute]) -> None:
    """Faults are always worth a line. That a route is meant for other cards matters only if nothing else was said."""
    causes = outcome.faults
    if not causes and outcome.route is None:
        causes = dict([outcome.unsuited.popitem()])
    for cause in dict.fromkeys(causes.values()):
        names = ", ".join(name for name, own in causes.items() if own == cause)
        warn_once(f"Convolving on route {outcome.route or 'torch'}, since {names} cannot run: {cause}")


def open_route(name: str, device: torch.device, dtype: torch.dtype, layers: Sequence[ConvLayer]) -> ConvRoute:
    """A route that is ready to run `layers`."""
    return first_ready(name, device, dtype, lambda route: route.prepare(layers)) or TorchRoute(device, dtype)
