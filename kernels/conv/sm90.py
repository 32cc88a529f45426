"""The `sm90` route: the Hopper convolution, on TMA and wgmma."""

import ctypes
import dataclasses
import functools

import torch

from ..layout.frames import RUN, round_up
from ..runtime.compiler import Variant
from ..runtime.hardware import Sm90
from ..runtime.launch import load_kernel
from ..runtime.target import ELEMENTS, Target
from ..runtime.tensor_map import BoxedTensor, TensorMap, tensor_map_of
from ..runtime.wgmma import wgmma_header
from .arithmetic import DIRECT, Arithmetic
from .box_upsampling import BoxUpsampling
from .fused_attention import FusedAttention
from .kernel_route import SELF_TEST_LAYER, KernelMethod, KernelRoute, Launcher, method_of
from .layer import ConvLayer
from .pack_weights import StepLayout
from .params import MAX_INPUTS, ProblemParams, tile_defines
from .pipeline import Sm80Route
from .problem import Problem, Tile
from .sm90_attention import SM90_HEAD_WIDTH, Sm90Attention
from .sm90_tiles import HOPPER_SHARED_BYTES, block_count, choose_tile, is_wide, ring_stages
from .winograd_squares import WinogradSquares

_WARPGROUP, _ROWS_PER_CONSUMER = 128, 8


class _Params(ctypes.Structure):
    _fields_ = (
        ("input", TensorMap * MAX_INPUTS),
        ("problem", ProblemParams),
        ("tiles", ctypes.c_int),
        # The kernel's structure is aligned to 64 bytes, as its tensor maps are.
        ("padding", ctypes.c_char * (-(ctypes.sizeof(ProblemParams) + 4) % 64)),
    )


@functools.cache
def _variant(target: Target, tile: Tile) -> Variant:
    patch_stages, weight_stages = ring_stages(tile)
    defines = {"PATCH_STAGES": patch_stages, "WEIGHT_STAGES": weight_stages, "SHARED_BYTES": HOPPER_SHARED_BYTES}
    operands, pairs = tile.arithmetic.operand_dtype(target.dtype), tile.arithmetic.frame_pairs
    defines["WITH_FP16_NORMED"] = int(tile.with_fp16_normed and target.dtype == torch.bfloat16)
    defines["BOX_SUMS"] = int(tile.arithmetic.box_sums)
    return target.variant(
        "conv_sm90_frame_pairs" if pairs else "conv_sm90",
        tile_defines(tile, _Params) | defines | {"OPERANDS": ELEMENTS[operands]},
        headers=(wgmma_header(tile.channels, operands),),
        shared_bytes=HOPPER_SHARED_BYTES,
        file="conv_frame_pairs" if pairs else None,
    )


def _boxed_clip(problem: Problem, tile: Tile, listed: bool) -> BoxedTensor:
    x, y = problem.x, problem.y
    frames = 1 if listed else problem.items * problem.time.input
    group_stride = round_up(problem.in_channels, RUN)
    pixel_stride = problem.groups * group_stride
    return BoxedTensor(
        shape=(problem.in_channels, x.input, y.input, frames, problem.groups),
        strides=(pixel_stride, x.input * pixel_stride, y.input * x.input * pixel_stride, group_stride),
        box=(tile.block_k, (tile.width + tile.taps - 1) * x.stride, (tile.height + tile.taps - 1) * y.stride, 1, 1),
        box_strides=(1, x.stride, y.stride, 1, 1),
    )


class Sm90Route(Sm90, KernelRoute):
    # With a shift it would test another kernel than Wan's.
    self_test_layer = dataclasses.replace(SELF_TEST_LAYER, zero_shift=True)
    attention_shared_bytes = HOPPER_SHARED_BYTES
    has_squares = True

    @functools.cached_property
    def _sm80(self) -> Sm80Route:
        return Sm80Route(self.card, self.device, self.dtype)

    def fastest_arithmetic(self, problem: Problem, fits_fp16: bool) -> Arithmetic:
        if not is_wide(problem):
            return DIRECT
        # A still has one time tap. In fp16 too, it keeps the bits that it has as a clip's first frame.
        pairs = (problem.time.taps, problem.time.stride, problem.time.dilation) == (3, 1, 1)
        return Arithmetic(fp16_operands=fits_fp16 and (pairs or self.dtype != torch.float16), frame_pairs=pairs)

    def fastest_upsampling(self, layer: ConvLayer) -> Arithmetic:
        # Box sums take a pass of their own, which is free only where the norm needs one.
        has_pass = layer.norm and not layer.norm_groups and layer.out_channels > self.method(layer).tile.channels
        return Arithmetic(box_sums=has_pass and layer.time_taps == 1)

    def method(self, layer: ConvLayer, arithmetic: Arithmetic = DIRECT) -> KernelMethod:
        if arithmetic.box_sums or arithmetic.squares:
            return method_of(BoxUpsampling if arithmetic.box_sums else WinogradSquares, self, layer, arithmetic)
        # The copy engine pads with zeros, and a strided layer's patches cannot be mended.
        is_beyond_it = layer.stride > 1 and layer.space_taps > layer.stride and layer.padding_mode != "zeros"
        return self._sm80.method(layer, arithmetic) if is_beyond_it else super().method(layer, arithmetic)

    def fused_attention(self, channels: int) -> FusedAttention | None:
        if channels == SM90_HEAD_WIDTH:
            return Sm90Attention(self.target, channels, self.attention_shared_bytes)
        return super().fused_attention(channels)

    def choose_tile(self, problem: Problem) -> Tile:
        return choose_tile(problem)

    def variant(self, tile: Tile) -> Variant:
        return _variant(self.target, tile)

    def step_layout(self, tile: Tile) -> StepLayout:
        column = tile.block_k // RUN
        tap = tile.channels * column
        return StepLayout(
            tap_y=tile.taps * tap, tap_x=tap, column=column, run=1, swizzled=True, part_columns=tile.channels
        )

    def launcher(self, problem: Problem, tile: Tile, listed: bool) -> Launcher:
        clip, kernel = _boxed_clip(problem, tile, listed), load_kernel(self.variant(tile), self.device)
        grid, tiles = (block_count(problem, tile, self.card), 1), tile.count(problem)
        threads = _WARPGROUP * (1 + tile.height // _ROWS_PER_CONSUMER)

        def launch(inputs: tuple[int, ...], params: ProblemParams) -> None:
            maps = tuple([tensor_map_of(address, clip) for address in inputs])
            kernel.launch(grid, threads, _Params(maps, params, tiles))

        return launch
