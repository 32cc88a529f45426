"""Winograd F(4x4, 3x3): a second way to run a route's fused convolution, with a quarter of the multiplications.

Two axes are transformed, and the taps along the third are slabs of each product's depth. With four frames or more the
two are time and width, which transforms the history at no extra cost. Otherwise they are height and width.
Nothing transformed outlives the call. Kept, the weights would take four times their memory and the history 2.25 times.
"""

import functools
from dataclasses import dataclass
from typing import cast

import torch

from ..gemm.route import GemmRoute
from ..gemm.routes import GEMM_ROUTES
from ..layout.frames import RUN, addresses, ceil_div, round_up
from ..runtime.compiler import Variant
from ..runtime.launch import MAX_GRID_HEIGHT, load_kernel
from .arithmetic import DIRECT, Arithmetic
from .kernel_route import KernelMethod, KernelRoute, method_of
from .layer import ConvLayer, ConvOutput, ConvWeights
from .method import ConvCall
from .pack_weights import PackedLayout, packed_layout
from .problem import PADDING_MODES, problem_of, streaming_problem
from .winograd_sizes import ELEMENT_BYTES, MOST_BAND_BYTES, TRANSFORMED_DTYPE, Sizes
from .winograd_transforms import (
    ALONG_TIME,
    IN_SPACE,
    KERNEL,
    LINES,
    MOST_OUTPUT_THREADS,
    THREADS,
    WIDE_ALONG_TIME,
    Band,
    InputParams,
    OutputParams,
    TileShape,
    Transforms,
    WeightsParams,
    transform_variants,
)

# What an H100 multiplies in the time that it moves a byte, and our product's speed beside our direct convolution's.
_MULTIPLY_ADDS_PER_BYTE = {"sm90": 125, "sm80": 90, "sm75": 60}
_PRODUCT_SPEED = 0.8


def serves(layer: ConvLayer) -> bool:
    plain = layer.space_taps == 3 and not (layer.has_four_phases or layer.is_strided or layer.float_output)
    return plain and layer.out_channels <= 2 * MOST_OUTPUT_THREADS


@dataclass(frozen=True)
class Winograd:
    """The algorithm on one route."""

    route: KernelRoute

    def method(self, layer: ConvLayer, arithmetic: Arithmetic = DIRECT) -> "WinogradMethod":
        """`arithmetic` is that of the calls that run directly."""
        return cast(WinogradMethod, method_of(WinogradMethod, self.route, layer, arithmetic))


@dataclass(frozen=True, eq=False)
class WinogradMethod(KernelMethod):
    """It reads the direct kernel's packed weights, and runs that kernel for a call that has no workspace."""

    @functools.cached_property
    def shapes(self) -> tuple[TileShape, ...]:
        if self.layer.time_taps != KERNEL:
            return (IN_SPACE,)
        # Wide tiles err up to twice as much. Only a bf16 network that hands over fp16 operands has room for that.
        has_room = self.arithmetic.operand_dtype(self.route.dtype) != self.route.dtype
        return (IN_SPACE, ALONG_TIME, WIDE_ALONG_TIME) if has_room else (IN_SPACE, ALONG_TIME)

    @property
    def variants(self) -> tuple[Variant, ...]:
        return self.variant, *self._winograd_variants

    @property
    def _winograd_variants(self) -> tuple[Variant, ...]:
        columns = Sizes(self.layer, 1, 1, 1, 1, IN_SPACE).columns
        return self._gemm.slab_variant(columns), *(own for shape in self.shapes for own in self._transforms(shape))

    @functools.cached_property
    def _gemm(self) -> GemmRoute:
        return GEMM_ROUTES[self.route.name](self.route.card, self.route.device, TRANSFORMED_DTYPE)

    def _transforms(self, shape: TileShape) -> Transforms:
        return transform_variants(self.route.target, shape, self.arithmetic.operand_dtype(self.route.dtype))

    def winograd_bytes(
        self, height: int, width: int, frames: int, time_taps: int, band_bytes: int = MOST_BAND_BYTES
    ) -> int:
        """A workspace for up to `frames` new frames of up to this size, before they are split."""
        return max(sizes.workspace_bytes(band_bytes) for sizes in _ways(self, height, width, frames, time_taps))

    def winograd_cost(self, height: int, width: int, frames: int, time_taps: int) -> float:
        """The time of one call without its launches, in the multiply-adds that the direct kernel does meanwhile."""
        return self._cost(_ways(self, height, width, frames, time_taps)[0])

    def band_count(self, height: int, width: int, frames: int, time_taps: int, workspace_bytes: int) -> int:
        return len(_ways(self, height, width, frames, time_taps)[0].bands(workspace_bytes))

    def _cost(self, sizes: Sizes) -> float:
        layer, tile = self.layer, self._gemm.slab_tile(sizes.columns)
        padded = round_up(sizes.sheets * sizes.tiles, tile.rows) * round_up(sizes.columns, tile.columns)
        multiplying = sizes.shape.products * padded * sizes.slabs * sizes.slab / _PRODUCT_SPEED
        per_element = _MULTIPLY_ADDS_PER_BYTE[self.route.name] * ELEMENT_BYTES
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
            self._convolve_transformed(weights, call._replace(output=output))

    def _convolve_transformed(self, packed: ConvWeights, call: ConvCall, overhang: tuple[int, int] = (0, 0)) -> None:
        """The first tile starts `overhang` rows and columns before the output. Rounding depends on that place."""
        layer, (history, frames, residuals, output, corner, workspace, *_) = self.layer, call
        assert workspace is not None
        made = (output.raw or output.normed)[0].shape
        problem = streaming_problem(layer, frames[0].shape, made, corner, len(history), len(frames))
        # Taps that would read only zeros are left out.
        time_taps = min(layer.time_taps, len(history) + len(frames))
        sizes = _ways(self, problem.y.output + overhang[0], problem.x.output + overhang[1], len(frames), time_taps)[0]
        inputs = (0,) * (time_taps - 1 - len(history)) + addresses(history + frames)
        outputs = addresses(residuals), addresses(output.raw), addresses(output.normed)
        variants, device = self._transforms(sizes.shape), workspace.device
        transform_input, transform_output = load_kernel(variants.input, device), load_kernel(variants.output, device)

        scratch, bands = workspace.view(TRANSFORMED_DTYPE), sizes.bands(len(workspace))
        weights = self._transformed_weights(scratch, packed, sizes).mT
        for first in bands:
            tiles = min(bands.step, sizes.tiles - first)
            band = Band(tuple(problem.y), tuple(problem.x), *overhang, sizes.tiles_across, first, tiles)
            transformed = _carved(scratch, sizes.weights, sizes.shape, sizes.input_sheets * tiles, sizes.slab)
            start = sizes.weights + transformed.numel()
            products = _carved(scratch, start, sizes.shape, sizes.sheets * tiles, sizes.columns)

            words = round_up(layer.in_channels, RUN) // 2, sizes.slab // 2
            reading = InputParams(inputs, transformed.data_ptr(), band, *words, PADDING_MODES.index(layer.padding_mode))
            transform_input.launch((ceil_div(tiles * words[1], THREADS), sizes.input_sheets), THREADS, reading)
            self._gemm.product_in_slabs(transformed, weights, products, slab_rows=tiles)
            writing = OutputParams(
                *outputs, *addresses((products, packed.bias, packed.affine)), band, sizes.channels // 2,
                packed.bias.stride(0) // 2, layer.frame_split, layer.scale, sizes.lines - overhang[0],
                layer.silu, layer.fp16_normed, layer.epsilon,
            )  # fmt: skip
            transform_output.launch((tiles * problem.phases, sizes.sheets), round_up(writing.words, 32), writing)

    def _transformed_weights(self, scratch: torch.Tensor, packed: ConvWeights, sizes: Sizes) -> torch.Tensor:
        layout, phases, filters = self._packed_layout
        params = WeightsParams(
            packed.weight.data_ptr(), scratch.data_ptr(), layout,
            phases, sizes.channels, sizes.slab // 2, sizes.layer.time_taps - sizes.time_taps, sizes.slabs,
        )  # fmt: skip
        load_kernel(self._transforms(sizes.shape).weights, scratch.device).launch((filters, 1), THREADS, params)
        return _carved(scratch, 0, sizes.shape, sizes.columns, sizes.slabs * sizes.slab)

    @functools.cached_property
    def _packed_layout(self) -> tuple[PackedLayout, int, int]:
        """How the weights lie, their phases, and their filters with the padding."""
        problem, tile = problem_of(self.layer), self.tile
        layout = packed_layout(problem, tile, self.route.step_layout(tile))
        return layout, problem.phases, tile.weight_tiles(problem) * tile.channels


# A plan and a decode both repeat the same few calls, and LTX's are short enough for the host to bound them.
@functools.lru_cache(maxsize=4096)
def _ways(method: WinogradMethod, height: int, width: int, frames: int, time_taps: int) -> list[Sizes]:
    """By tiles in space, and where it could pay also by tiles along time. The cheapest comes first."""
    has_tiles_in_time = time_taps == KERNEL and frames >= LINES - 1 and height + KERNEL <= MAX_GRID_HEIGHT
    shapes = (shape for shape in method.shapes if has_tiles_in_time or not shape.along_time)
    return sorted((Sizes(method.layer, height, width, frames, time_taps, shape) for shape in shapes), key=method._cost)


def _carved(scratch: torch.Tensor, start: int, shape: TileShape, rows: int, columns: int) -> torch.Tensor:
    """A matrix for each product."""
    return scratch[start : start + shape.products * rows * columns].view(shape.products, rows, columns)
