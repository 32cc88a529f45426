"""The `sm80`, `sm75` and `simt` routes. They differ in how a block copies and multiplies, and share the rest."""

import ctypes
import functools
from typing import ClassVar

import torch

from ..errors import UnsuitedRouteError
from .card import Card
from .compiler import Variant
from .conv_params import MAX_INPUTS, ProblemParams, tile_defines
from .conv_pipeline_tiles import BLOCKS_TOGETHER, SIMT, SM75, SM80, WARPS, Pipeline
from .frames import RUN, addresses
from .kernel_route import KernelRoute
from .launch import load_kernel
from .pack_weights import StepLayout
from .problem import Problem, Tile
from .target import Target


class _Params(ctypes.Structure):
    _fields_ = (("input", ctypes.c_void_p * MAX_INPUTS), ("problem", ProblemParams))


class _PipelineRoute(KernelRoute):
    pipeline: ClassVar[Pipeline]
    file: ClassVar[str]

    def choose_tile(self, problem: Problem) -> Tile:
        return self.pipeline.choose_tile(problem, self.card)

    def variant(self, tile: Tile) -> Variant:
        return _variant(self.name, self.file, self.target, tile, self.pipeline.shared_bytes(tile))

    def step_layout(self, tile: Tile) -> StepLayout:
        tap = tile.block_k // RUN * tile.channels
        return StepLayout(tap_y=tap, tap_x=tile.taps * tap, column=1, run=tile.channels, swizzled=False)

    def launch(self, problem: Problem, tile: Tile, inputs: list[torch.Tensor], params: ProblemParams) -> None:
        kernel = load_kernel(self.variant(tile), self.device)
        kernel.launch((tile.count(problem), 1), WARPS * 32, _Params(addresses(inputs), params))


@functools.cache
def _variant(route: str, file: str, target: Target, tile: Tile, shared_bytes: int) -> Variant:
    defines = {"WARPS": WARPS, "BLOCKS_TOGETHER": BLOCKS_TOGETHER, "SHARED_BYTES": shared_bytes}
    return target.variant(f"conv_{route}", tile_defines(tile, _Params) | defines, shared_bytes=shared_bytes, file=file)


def _check_tensor_cores(card: Card, capability: tuple[int, int], series: str) -> None:
    if card.capability < capability or not card.has_tensor_cores:
        raise UnsuitedRouteError(f"it needs the tensor cores of an {series} or newer card, which {card.name} lacks")


class Sm80Route(_PipelineRoute):
    name = "sm80"
    dtypes = (torch.bfloat16, torch.float16)
    before_ampere = False
    pipeline, file = SM80, "conv_mma"

    def check_card(self, card: Card) -> None:
        _check_tensor_cores(card, (8, 0), "RTX 30")


class Sm75Route(_PipelineRoute):
    name = "sm75"
    dtypes = (torch.float16,)
    before_ampere = True
    pipeline, file = SM75, "conv_mma"

    def check_card(self, card: Card) -> None:
        _check_tensor_cores(card, (7, 5), "RTX 20")


class SimtRoute(_PipelineRoute):
    name = "simt"
    dtypes = (torch.float32, torch.float16, torch.bfloat16)
    before_ampere = True
    pipeline, file = SIMT, "conv_simt"

    def check_card(self, card: Card) -> None:
        """Any card will do."""
