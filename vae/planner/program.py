"""A description on one route, with the method of every layer. The planner and the engine both work from it."""

import functools
from collections.abc import Container, Hashable
from dataclasses import dataclass

from ...kernels.conv.layer import ConvLayer
from ...kernels.conv.method import ConvRoute, Method
from ...kernels.conv.winograd import Winograd
from ...kernels.layout.frames import round_up
from ..network.description import Description
from .slots import ALIGNMENT


@dataclass(frozen=True, eq=False)
class Program:
    description: Description
    route: ConvRoute
    methods: tuple[tuple[Method, ...], ...]
    """For each stage, one for each of its layers."""
    allows_winograd: bool

    @functools.cached_property
    def weight_bytes(self) -> int:
        parts = (part for stage in self.methods for method in stage for part in method.packed_bytes)
        return sum(round_up(part, ALIGNMENT) for part in parts)

    @functools.cached_property
    def packing(self) -> Hashable:
        return tuple(method.packing for stage in self.methods for method in stage)


def program_of(
    description: Description, route: ConvRoute, winograd: Winograd | None = None, direct_stages: Container[int] = ()
) -> Program:
    def method(stage: int, layer: ConvLayer) -> Method:
        if winograd and winograd.serves(layer) and stage not in direct_stages:
            return winograd.method(layer)
        return route.method(layer)

    stages = enumerate(description.stages)
    methods = tuple(tuple(method(index, layer) for layer in stage.layers.values()) for index, stage in stages)
    return Program(description, route, methods, winograd is not None)
