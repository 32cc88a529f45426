"""A description on one route, with the method of every layer. The planner and the engine both work from it."""

import functools
import itertools
from collections.abc import Callable, Container, Hashable, Mapping
from dataclasses import dataclass, field, replace

import torch

from ...kernels.conv.arithmetic import DIRECT, Arithmetic
from ...kernels.conv.fused_attention import FusedAttention
from ...kernels.conv.kernel_route import KernelRoute
from ...kernels.conv.layer import ConvLayer
from ...kernels.conv.method import ConvRoute, Method
from ...kernels.conv.problem import problem_of
from ...kernels.conv.winograd import Winograd, serves
from ...kernels.conv.winograd_squares import SQUARE
from ...kernels.layout.frames import round_up
from ..network.description import Description
from ..network.stage import Stage
from ..network.steps import Attention
from .cost import may_outrun
from .slots import ALIGNMENT


@dataclass(frozen=True, eq=False)
class Program:
    description: Description
    route: ConvRoute
    methods: tuple[tuple[Method, ...], ...]
    """For each stage, one for each of its layers."""
    allows_winograd: bool = False
    attentions: Mapping[int, FusedAttention] = field(default_factory=dict)
    """By their stage. torch computes any other attention."""

    @property
    def risks_fp16(self) -> bool:
        """Whether it keeps a GroupNorm's result in fp16, which nothing bounds."""
        return any(method.layer.fp16_normed and method.layer.norm_groups for method in self.all_methods)

    @property
    def may_park_weights(self) -> bool:
        """On a CPU that would save nothing."""
        return self.route.device.type != "cpu"

    @functools.cached_property
    def stages(self) -> tuple[Stage, ...]:
        """The description's, with the grids of those that take squares.

        Each grid lies half a square off the last, so a halo grows by two pixels a layer instead of four.
        """
        starts = itertools.cycle((0, SQUARE // 2))
        return tuple(
            replace(stage, square_start=next(starts)) if own and own[0].arithmetic.squares else stage
            for stage, own in zip(self.description.stages, self.methods, strict=True)
        )

    @functools.cached_property
    def all_methods(self) -> tuple[Method, ...]:
        return tuple(method for stage in self.methods for method in stage)

    @functools.cached_property
    def arithmetics(self) -> frozenset[Arithmetic]:
        """Those other than the direct algorithm's."""
        return frozenset(method.arithmetic for method in self.all_methods) - {DIRECT}

    @functools.cached_property
    def pairing_stages(self) -> frozenset[int]:
        """Those that are quicker with frames in pairs. Squares are, since each call transforms the history again."""
        arithmetics = ((index, own[0].arithmetic, own[0].layer) for index, own in enumerate(self.methods) if own)
        return frozenset(
            index for index, own, layer in arithmetics if own.frame_pairs or (own.squares and layer.time_taps > 1)
        )

    @functools.cached_property
    def weight_bytes(self) -> int:
        return sum(self._stage_bytes)

    def weight_bytes_of(self, stages: range) -> int:
        return sum(self._stage_bytes[stages.start : stages.stop])

    @functools.cached_property
    def _stage_bytes(self) -> list[int]:
        return [
            sum(round_up(part, ALIGNMENT) for method in own for part in method.packed_bytes) for own in self.methods
        ]

    @functools.cached_property
    def packing(self) -> Hashable:
        return tuple(method.packing for method in self.all_methods)


def program_of(description: Description, route: ConvRoute) -> Program:
    """The algorithm `direct`."""
    methods = tuple(tuple(map(route.method, stage.layers.values())) for stage in description.stages)
    return Program(description, route, methods)


def fastest_program(
    description: Description,
    route: KernelRoute,
    is_bounded: Callable[[int], bool],
    winograd: Winograd | None = None,
    faint_stages: Container[int] = (),
) -> Program:
    """The algorithm `auto`. `is_bounded` says whether a stage that reads a norm's result fits fp16.

    With `winograd`, that takes the layers where it could be faster still, except those too faint for fp16.
    """
    stages, norm_readers = description.stages, description.norm_readers
    # Frame pairs keep more frames in memory, and tiles are a costly way out for a GroupNorm. A mosaic's are small.
    has_costly_tiles = description.has_group_norms and not description.mosaic

    def arithmetic_of(index: int) -> Arithmetic:
        if (layer := stages[index].layer) is None:
            return DIRECT
        if layer.upsample and not (stages[index].noise or len(stages[index].layers) > 1):
            return route.fastest_upsampling(layer)
        fastest = route.fastest_arithmetic(problem_of(layer), fits_fp16=index in norm_readers)
        if index == max(norm_readers, default=None):
            # The head's error goes straight into the result, and with so few filters memory bounds it anyway.
            fastest = fastest._replace(half_sums=False)
        if description.has_group_norms and route.before_ampere:
            # Turing's chains round twice as often, which is more than such a network's own error leaves room for.
            fastest = fastest._replace(half_sums=False)
        if not fastest.row_pairs and (has_costly_tiles or layer.out_channels < description.narrowest_frame_pairs):
            return DIRECT
        if index in norm_readers:
            return fastest if fastest != DIRECT and is_bounded(index) else DIRECT
        # Pairs on the residual stream add an error for which only a bf16 network has room.
        # The first layer is too small to be worth any.
        return fastest if route.dtype == torch.bfloat16 and layer.in_channels > description.input_channels else DIRECT

    def takes_winograd(index: int) -> bool:
        layer = stages[index].layer
        if not (winograd and layer and serves(layer)) or index in faint_stages:
            return False
        return may_outrun(winograd.method(layer), arithmetic_of(index))

    winograd_stages = set(filter(takes_winograd, range(len(stages))))

    def with_winograd(index: int) -> Arithmetic:
        own, layer = arithmetic_of(index), stages[index].layer
        # Only a bf16 network has room for more rounding, and more still with fp16 operands.
        has_room = route.has_squares and route.dtype == torch.bfloat16 and own.fp16_operands
        if index in winograd_stages:
            return Arithmetic(fp16_operands=has_room)
        is_plain = layer and serves(layer) and layer.scale == len(stages[index].layers) == 1
        is_wide = layer and is_plain and min(layer.in_channels, layer.filters) >= description.narrowest_squares
        return Arithmetic(fp16_operands=True, squares=True) if has_room and is_wide else own

    arithmetics = list(map(with_winograd, range(len(stages))))
    fp16_writers = {writer for reader, writer in norm_readers.items() if arithmetics[reader].fp16_operands}

    def method(index: int, layer: ConvLayer) -> Method:
        # A stage's other layers, for its shortcut or the clip's first frame, have too few time taps to pair.
        own = arithmetics[index] if layer == stages[index].layer else arithmetics[index]._replace(frame_pairs=False)
        layer = replace(layer, fp16_normed=index in fp16_writers)
        if winograd and index in winograd_stages and serves(layer):
            return winograd.method(layer, own)
        return route.method(layer, own)

    methods = tuple(
        tuple(method(index, layer) for layer in stage.layers.values()) for index, stage in enumerate(stages)
    )
    attending = ((index, stage) for index, stage in enumerate(stages) if isinstance(stage.step, Attention))
    attentions = {index: own for index, stage in attending if (own := route.fused_attention(stage.out_channels))}
    return Program(description, route, methods, winograd is not None, attentions)
