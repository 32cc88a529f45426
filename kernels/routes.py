"""The choice between the kernels and torch."""

from collections.abc import Callable, Sequence

import torch

from ..errors import InputError, RouteError
from ..log import warn_once
from .conv import ConvLayer, Route
from .conv_sm90 import Sm90Route
from .conv_torch import TorchRoute

# Fastest first.
_KERNEL_ROUTES: dict[str, Callable[[torch.device, torch.dtype], Route]] = {"sm90": Sm90Route}
ROUTE_NAMES = ("auto", *_KERNEL_ROUTES, "torch")


def check_route_name(name: str) -> None:
    if name not in ROUTE_NAMES:
        raise InputError(f"There is no route {name!r}. Choose one of: {', '.join(ROUTE_NAMES)}.")


def open_route(name: str, device: torch.device, dtype: torch.dtype, layers: Sequence[ConvLayer]) -> Route:
    """A route that is ready to run `layers`. Only `auto` falls back; a forced route raises RouteError."""
    check_route_name(name)
    refusals = []
    for candidate, make_route in _KERNEL_ROUTES.items():
        if name == candidate or (name == "auto" and device.type == "cuda"):
            try:
                route = make_route(device, dtype)
                route.prepare(layers)
                return route
            except RouteError as reason:
                refusals.append(f"route {candidate} cannot run: {reason}")
    if refusals and name != "auto":
        raise RouteError(f"The {refusals[0]}. Route auto picks one that can.")
    if refusals:
        warn_once(f"Convolving with torch instead of Tacit's kernels, because {'; '.join(refusals)}")
    return TorchRoute(device, dtype)
