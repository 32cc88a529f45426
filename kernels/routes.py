"""The loader: which routes a device can be trusted with, and how `auto` steps down through them."""

import contextlib
import os
from collections.abc import Callable, Sequence
from typing import TypeVar, cast

import torch

from ..errors import InputError, RouteError, TacitError, UnsuitedRouteError, first_line
from ..log import warn_once
from .conv.kernel_route import KernelRoute
from .conv.layer import ConvLayer, Route
from .conv.pipeline import SimtRoute, Sm75Route, Sm80Route
from .conv.sm90 import Sm90Route
from .conv.torch_route import TorchRoute, has_cudnn
from .runtime.card import Card, card_of
from .runtime.hardware import Hardware
from .runtime.once import Once
from .runtime.out_of_memory import is_out_of_memory

KERNEL_ROUTES: dict[str, type[KernelRoute]] = {
    route.name: route for route in (Sm90Route, Sm80Route, Sm75Route, SimtRoute)
}
"""Fastest first."""
ROUTE_NAMES = ("auto", *KERNEL_ROUTES, "torch")
SKIP_VARIABLE = "TACIT_SKIP_ROUTES"

Kernels = TypeVar("Kernels", bound=Hardware)


def check_route_name(name: str) -> None:
    if name not in ROUTE_NAMES:
        raise InputError(f"There is no route {name!r}. Choose one of: {', '.join(ROUTE_NAMES)}.")


def trusted(
    kind: type[Kernels], device: torch.device, dtype: torch.dtype, ahead: Callable[[Kernels], object] | None = None
) -> Kernels:
    """The route, once it has passed its self-test on this device. The error says why not, as a clause.

    If the test is still to run, `ahead` may first compile what the caller will need.
    """
    if kind.name in os.environ.get(SKIP_VARIABLE, "").lower().replace(",", " ").split():
        raise UnsuitedRouteError(f"{SKIP_VARIABLE} lists it")
    return cast(Kernels, _tested(kind, device, dtype, ahead=ahead))


def trusted_route(
    name: str, device: torch.device, dtype: torch.dtype, ahead: Callable[[KernelRoute], object] | None = None
) -> KernelRoute:
    return trusted(KERNEL_ROUTES[name], device, dtype, ahead)


@Once
def _tested(
    kind: type[Kernels], device: torch.device, dtype: torch.dtype, ahead: Callable[[Kernels], object] | None
) -> Kernels:
    card = card_of(device)
    if card is None:
        raise UnsuitedRouteError(f"it needs an NVIDIA card, and {device} is none")
    route = kind(card, device, dtype)
    if ahead:
        # One caller's problem is no verdict on the route. The caller meets it again when it prepares.
        with contextlib.suppress(Exception):
            ahead(route)
    try:
        route.test_itself()
    except TacitError:
        raise
    except Exception as error:  # A driver or CuPy that we have never met fails in its own ways.
        if is_out_of_memory(error):
            raise torch.cuda.OutOfMemoryError(str(error)) from error
        raise RouteError(
            f"its self-test failed with {type(error).__name__}: {first_line(error)}. "
            f"If CUDA errors follow, restart with the environment variable {SKIP_VARIABLE}={kind.name}"
        ) from error
    return route


def cudnn_serves(card: Card, dtype: torch.dtype) -> bool:
    return has_cudnn() and not card.is_zluda and (dtype != torch.bfloat16 or card.has_bf16)


def _auto_candidates(device: torch.device, dtype: torch.dtype) -> list[str]:
    card = card_of(device)
    cudnn_outruns_simt = card and card.has_tensor_cores and dtype != torch.float32 and cudnn_serves(card, dtype)
    return [name for name in KERNEL_ROUTES if name != "simt" or not cudnn_outruns_simt]


def first_ready(
    name: str, device: torch.device, dtype: torch.dtype, prepare: Callable[[KernelRoute], object]
) -> KernelRoute | None:
    """The route on which `prepare` succeeds, or None for torch. Only `auto` steps down; a forced route raises.

    `prepare` may run twice, first on a route that is still untested, so it must launch nothing.
    """
    check_route_name(name)
    if name == "torch" or (name == "auto" and device.type != "cuda"):
        return None
    refusals: dict[str, RouteError] = {}
    for candidate in _auto_candidates(device, dtype) if name == "auto" else [name]:
        try:
            route = trusted_route(candidate, device, dtype, ahead=prepare)
            prepare(route)
        except RouteError as reason:
            if name != "auto":
                raise type(reason)(f"Route {name} cannot run: {reason}. Route auto picks one that can.") from reason
            refusals[candidate] = reason
        else:
            _explain_step_down(refusals, route.name)
            return route
    _explain_step_down(refusals, "torch")
    return None


def _explain_step_down(refusals: dict[str, RouteError], taken: str) -> None:
    """Faults are always worth a line. That a route is meant for other cards matters only if nothing else was said."""
    faults = {name: reason for name, reason in refusals.items() if not isinstance(reason, UnsuitedRouteError)}
    if not faults and taken == "torch":
        faults = dict([refusals.popitem()])
    for cause in dict.fromkeys(map(str, faults.values())):
        names = ", ".join(name for name, reason in faults.items() if str(reason) == cause)
        warn_once(f"Convolving on route {taken}, since {names} cannot run: {cause}")


def open_route(name: str, device: torch.device, dtype: torch.dtype, layers: Sequence[ConvLayer]) -> Route:
    """A route that is ready to run `layers`."""
    return first_ready(name, device, dtype, lambda route: route.prepare(layers)) or TorchRoute(device, dtype)
