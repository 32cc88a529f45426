"""Winograd F(4x4, 3x3): a second way to run a route's fused convolution, with a quarter of the multiplications.

Two axes are transformed, and the taps along the third are slabs of each product's depth. With four frames or more the
two are time and width, which transforms the history at no extra cost. Otherwise they are height and width.
Nothing transformed outlives the call. Kept, the weights would take four times their memory and the history 2.25 times.
"""

import functools
from dataclasses import dataclass

import torch

from ..gemm.route import SLAB_UNIT, GemmRoute
from ..layout.frames import RUN, addresses, bytes_of, ceil_div, round_up
from ..runtime.launch import MAX_GRID_HEIGHT, load_all, load_kernel
from .kernel_route import KernelMethod, KernelRoute
from .layer import ConvLayer, ConvOutput, ConvWeights
from .method import ConvCall
from .pack_weights import PackedLayout, packed_layout
from .problem import PADDING_MODES, problem_of, streaming_problem
from .winograd_transforms import (
    KERNEL,
    MOST_OUTPUT_THREADS,
    PRODUCTS,
    THREADS,
    TILE,
    Band,
    InputParams,
    OutputParams,
    WeightsParams,
    transform_variants,
)

# Of everything that is transformed. bf16 has too few digits for what the transforms amplify.
TRANSFORMED_DTYPE = torch.float16
_ELEMENT_BYTES = bytes_of(TRANSFORMED_DTYPE)

# Tiles go in bands of this much scratch memory. One product's share of it stays in the L2 cache for its slabs.
_BAND_BYTES = 512 * 2**20
# What an H100 multiplies in the time that it moves a byte, and our product's speed beside our direct convolution's.
_MULTIPLY_ADDS_PER_BYTE = {"sm90": 125, "sm80": 90, "sm75": 60}
_PRODUCT_SPEED = 0.8


@dataclass(frozen=True)
class _Sizes:
    """Of one call, in elements."""

    layer: ConvLayer
    height: int
    width: int
    frames: int
    time_taps: int
    along_time: bool
    """Whether a tile's lines are frames, and its sheets rows. Otherwise it is the other way round."""

    @property
    def lines(self) -> int:
        return self.frames if self.along_time else self.height

    @property
    def sheets(self) -> int:
        return self.height if self.along_time else self.frames

    @property
    def slabs(self) -> int:
        return KERNEL if self.along_time else self.time_taps

    @functools.cached_property
    def tiles(self) -> int:
        """In one sheet."""
        return ceil_div(self.lines, TILE) * ceil_div(self.width, TILE)

    @functools.cached_property
    def slab(self) -> int:
        return round_up(self.layer.in_channels, SLAB_UNIT)

    @functools.cached_property
    def channels(self) -> int:
        return round_up(self.layer.out_channels, RUN)

    @functools.cached_property
    def columns(self) -> int:
        return self.layer.filters // self.layer.out_channels * self.channels

    @property
    def input_sheets(self) -> int:
        return self.sheets + self.slabs - 1

    @property
    def weights(self) -> int:
        return PRODUCTS * self.columns * self.slabs * self.slab

    @property
    def per_tile(self) -> int:
        return PRODUCTS * (self.input_sheets * self.slab + self.sheets * self.columns)

    @property
    def most_tiles_per_band(self) -> int:
        return min(self.tiles, max(1, _BAND_BYTES // _ELEMENT_BYTES // self.per_tile))

    @property
    def scratch(self) -> int:
        """Enough for any smaller call too."""
        return self.weights + min(self.tiles * self.per_tile, max(_BAND_BYTES // _ELEMENT_BYTES, self.per_tile))


def _ways(layer: ConvLayer, height: int, width: int, frames: int, time_taps: int) -> list[_Sizes]:
    """By tiles in space, and where it could pay also by tiles along time."""
    has_tiles_in_time = time_taps == KERNEL and frames >= TILE - 1 and height + KERNEL <= MAX_GRID_HEIGHT
    return [_Sizes(layer, height, width, frames, time_taps, along) for along in {False, has_tiles_in_time}]


@dataclass(frozen=True)
class Winograd:
    """The algorithm on one route."""

    route: KernelRoute
    gemm: GemmRoute

    def prepare(self) -> None:
        transforms = (own for along in (False, True) for own in transform_variants(self.route.target, along))
        load_all(frozenset({*transforms, *self.gemm.slab_variants()}), self.route.device)

    def serves(self, layer: ConvLayer) -> bool:
        plain = layer.space_taps == 3 and not (layer.has_four_phases or layer.is_strided or layer.float_output)
        return plain and layer.out_channels <= 2 * MOST_OUTPUT_THREADS

    def method(self, layer: ConvLayer) -> "WinogradMethod":
        return WinogradMethod(self.route, layer, self.route.method(layer).tile, self.gemm)


@dataclass(frozen=True, eq=False)
class WinogradMethod(KernelMethod):
    """It reads the direct kernel's packed weights, and runs that kernel for a call that has no scratch memory."""

    gemm: GemmRoute

    def winograd_bytes(self, height: int, width: int, frames: int, time_taps: int) -> int:
        """Scratch memory for up to `frames` new frames of up to this size, before they are split."""
        return max(sizes.scratch for sizes in _ways(self.layer, height, width, frames, time_taps)) * _ELEMENT_BYTES

    def winograd_cost(self, height: int, width: int, frames: int, time_taps: int) -> float:
        """The time of one call without its launches, in the multiply-adds that the direct kernel does meanwhile."""
        return min(map(self._cost, _ways(self.layer, height, width, frames, time_taps)))

    def _cost(self, sizes: _Sizes) -> float:
        layer, tile = self.layer, self.gemm.slab_tile(sizes.columns)
        padded = round_up(sizes.sheets * sizes.tiles, tile.rows) * round_up(sizes.columns, tile.columns)
        multiplying = PRODUCTS * padded * sizes.slabs * sizes.slab / _PRODUCT_SPEED
        per_element = _MULTIPLY_ADDS_PER_BYTE[self.route.name] * _ELEMENT_BYTES
        # Each is moved once by a transform, and once by the products.
        transformed = (sizes.weights + sizes.tiles * sizes.per_tile) * per_element
        channels = (sizes.frames + sizes.time_taps - 1) * layer.in_channels + 2 * sizes.frames * layer.filters
        plain = sizes.height * sizes.width * channels + layer.weight_count // layer.time_taps * sizes.time_taps
        return max(multiplying, transformed) + transformed + plain * per_element

    def _fuses_norm(self, call: ConvCall) -> bool:
        return call.workspace is not None or super()._fuses_norm(call)

    def _launch(self, weights: ConvWeights, call: ConvCall, output: ConvOutput) -> None:
        if call.workspace is None:
            super()._launch(weights, call, output)
        else:
            self._convolve_transformed(weights, call._replace(output=output), call.workspace)

    def _convolve_transformed(self, packed: ConvWeights, call: ConvCall, scratch: torch.Tensor) -> None:
        """Rounding depends on where the output starts."""
        layer, (history, frames, residuals, output, corner, *_) = self.layer, call
        made = (output.raw or output.normed)[0].shape
        problem = streaming_problem(layer, frames[0].shape, made, corner, len(history), len(frames))
        # Taps that would read only zeros are left out.
        time_taps = min(layer.time_taps, len(history) + len(frames))
        sizes = min(_ways(layer, problem.y.output, problem.x.output, len(frames), time_taps), key=self._cost)
        inputs = (0,) * (time_taps - 1 - len(history)) + addresses(history + frames)
        outputs = addresses(residuals), addresses(output.raw), addresses(output.normed)
        variants = transform_variants(self.route.target, sizes.along_time)
        transform_input, transform_output = (load_kernel(v, scratch.device) for v in (variants.input, variants.output))

        scratch = scratch.view(TRANSFORMED_DTYPE)
        weights = self._transformed_weights(scratch, packed, sizes)
        bands = ceil_div(sizes.tiles, sizes.most_tiles_per_band)
        for first in range(0, sizes.tiles, step := ceil_div(sizes.tiles, bands)):
            tiles = min(step, sizes.tiles - first)
            band = Band(tuple(problem.y), tuple(problem.x), first, tiles)
            transformed = _carved(scratch, sizes.weights, sizes.input_sheets * tiles, sizes.slab)
            products = _carved(scratch, sizes.weights + transformed.numel(), sizes.sheets * tiles, sizes.columns)

            words = round_up(layer.in_channels, RUN) // 2, sizes.slab // 2
            reading = InputParams(inputs, transformed.data_ptr(), band, *words, PADDING_MODES.index(layer.padding_mode))
            transform_input.launch((ceil_div(tiles * words[1], THREADS), sizes.input_sheets), THREADS, reading)
            self.gemm.product_in_slabs(transformed, weights.mT, products, slab_rows=tiles)
            writing = OutputParams(
                *outputs, *addresses((products, packed.bias, packed.affine)), band, sizes.channels // 2,
                packed.bias.stride(0) // 2, layer.frame_split, layer.scale, sizes.lines,
                layer.silu, layer.fp16_normed, layer.epsilon,
            )  # fmt: skip
            transform_output.launch((tiles * problem.phases, sizes.sheets), round_up(writing.words, 32), writing)

    def _transformed_weights(self, scratch: torch.Tensor, packed: ConvWeights, sizes: _Sizes) -> torch.Tensor:
        layout, phases, filters = self._packed_layout
        params = WeightsParams(
            packed.weight.data_ptr(), scratch.data_ptr(), layout,
            phases, sizes.channels, sizes.slab // 2, sizes.layer.time_taps - sizes.time_taps, sizes.slabs,
        )  # fmt: skip
        variant = transform_variants(self.route.target, sizes.along_time).weights
        load_kernel(variant, scratch.device).launch((filters, 1), THREADS, params)
        return _carved(scratch, 0, sizes.columns, sizes.slabs * sizes.slab)

    @functools.cached_property
    def _packed_layout(self) -> tuple[PackedLayout, int, int]:
        """How the weights lie, their phases, and their filters with the padding."""
        problem, tile = problem_of(self.layer), self.tile
        layout = packed_layout(problem, tile, self.route.step_layout(tile))
        return layout, problem.phases, tile.weight_tiles(problem) * tile.channels


def _carved(scratch: torch.Tensor, start: int, rows: int, columns: int) -> torch.Tensor:
    """A matrix for each product."""
    return scratch[start : start + PRODUCTS * rows * columns].view(PRODUCTS, rows, columns)
