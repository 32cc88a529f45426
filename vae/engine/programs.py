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
        self._direct_or_winograd: dict[tuple[ConvRoute, Winograd | None], Program] = {}
        self._auto: dict[KernelRoute, Program] = {}

    def ready(self, route_name: str, dtype: torch.dtype, algorithm: str) -> Program:
        """An algorithm is only allowed, and never forced, so a route that cannot run it convolves directly."""
        kernels = first_ready(route_name, self._device, dtype, functools.partial(self._compile, algorithm=algorithm))
        route = kernels or TorchRoute(self._device, dtype)
        try:
            if algorithm == "winograd":
                return self._program(route, trusted_winograd(route))
            if algorithm == "auto" and kernels:
                return self._trusted_auto(kernels)
        except RouteError as reason:
            doing = self._description.direction.doing.capitalize()
            warn_once(f"{doing} by the direct algorithm, since {algorithm} cannot run: {reason}.")
            route.prepare(self._description.layers)
        return self._program(route)

    def _compile(self, route: KernelRoute, algorithm: str) -> None:
        program = self._fastest(route) if algorithm == "auto" else self._program(route)
        try:
            route.prepare_methods(program.all_methods, program.attentions.values())
        except RouteError:
            # Only if the direct kernels fail too is that a verdict on the route.
            route.prepare(self._description.layers)

    def _trusted_auto(self, route: KernelRoute) -> Program:
        program = self._fastest(route)
        route.prepare_methods(program.all_methods, program.attentions.values())
        for arithmetic in program.arithmetics:
            check_arithmetic(route, arithmetic)
        for attention in program.attentions.values():
            check_attention(route, attention)
        return program

    def _program(self, route: ConvRoute, winograd: Winograd | None = None) -> Program:
        if (key := (route, winograd)) not in self._direct_or_winograd:
            faint = faint_stages(self._description.stages, self._weights) if winograd else frozenset()
            self._direct_or_winograd[key] = program_of(self._description, route, winograd, faint)
        return self._direct_or_winograd[key]

    def _fastest(self, route: KernelRoute) -> Program:
        if route not in self._auto:
            self._auto[route] = fastest_program(self._description, route, lambda stage: stage in self._bounded_stages)
        return self._auto[route]

    @functools.cached_property
    def _bounded_stages(self) -> frozenset[int]:
        return bounded_stages(self._description, self._weights)
