"""One network's program for each route and algorithm, compiled and self-tested."""

import functools

import torch

from ...errors import RouteError
from ...kernels.conv.kernel_route import KernelRoute
from ...kernels.conv.method import ConvRoute
from ...kernels.conv.torch_route import TorchRoute
from ...kernels.conv.winograd import Winograd
from ...kernels.routes import check_arithmetic, check_attention, first_ready, trusted_winograd
from ...log import warn_once
from ..network.description import Description
from ..network.recipes import Weights
from ..planner.program import Program, fastest_program, program_of
from .fp16_range import bounded_stages, faint_stages


class Programs:
    def __init__(self, description: Description, weights: Weights, device: torch.device) -> None:
        self._description, self._weights, self._device = description, weights, device
        self._direct: dict[ConvRoute, Program] = {}
        self._fast: dict[tuple[KernelRoute, Winograd | None], Program] = {}

    def ready(self, route_name: str, dtype: torch.dtype, algorithm: str) -> Program:
        """An algorithm is only allowed, and never forced, so a route that cannot run it convolves directly."""
        kernels = first_ready(route_name, self._device, dtype, functools.partial(self._compile, algorithm=algorithm))
        route = kernels or TorchRoute(self._device, dtype)
        try:
            if algorithm == "winograd":
                winograd = trusted_winograd(route)
                return self._trusted(winograd.route, winograd)
            if algorithm == "auto" and kernels:
                return self._trusted(kernels)
        except RouteError as reason:
            doing = self._description.direction.doing.capitalize()
            warn_once(f"{doing} by the direct algorithm, since {algorithm} cannot run: {reason}.")
            route.prepare(self._description.layers)
        return self._program(route)

    def _compile(self, route: KernelRoute, algorithm: str) -> None:
        program = self._program(route) if algorithm == "direct" else self._fastest(route)
        try:
            route.prepare_methods(program.all_methods, program.attentions.values())
        except RouteError:
            # Only if the direct kernels fail too is that a verdict on the route.
            route.prepare(self._description.layers)

    def _trusted(self, route: KernelRoute, winograd: Winograd | None = None) -> Program:
        program = self._fastest(route, winograd)
        route.prepare_methods(program.all_methods, program.attentions.values())
        for arithmetic in program.arithmetics:
            check_arithmetic(route, arithmetic)
        for attention in program.attentions.values():
            check_attention(route, attention)
        return program

    def _program(self, route: ConvRoute) -> Program:
        if route not in self._direct:
            self._direct[route] = program_of(self._description, route)
        return self._direct[route]

    def _fastest(self, route: KernelRoute, winograd: Winograd | None = None) -> Program:
        if (key := (route, winograd)) not in self._fast:
            faint = faint_stages(self._description.stages, self._weights) if winograd else ()
            self._fast[key] = fastest_program(
                self._description, route, lambda stage: stage in self._bounded_stages, winograd, faint
            )
        return self._fast[key]

    @functools.cached_property
    def _bounded_stages(self) -> frozenset[int]:
        return bounded_stages(self._description, self._weights)
