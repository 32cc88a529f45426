"""What every route of our own kernels does on the host. A subclass brings its tiles and its convolution kernel."""

import abc
import functools
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, replace
from typing import ClassVar

import torch

from ...errors import UnsuitedRouteError
from ..layout.channels_last import channels_last, channels_last_variant
from ..layout.enlarge import enlarge, enlarge_variant
from ..layout.frames import RUN, addresses, bytes_of, round_up
from ..runtime.compiler import Variant
from ..runtime.hardware import H100_MULTIPROCESSORS, Hardware
from ..runtime.launch import load_all
from .arithmetic import DIRECT, Arithmetic
from .channel_norm import channel_norm, norm_variant
from .fused_attention import HEAD_WIDTHS, FusedAttention
from .group_norm import MOST_CHANNELS, group_norm, group_norm_variants, totals_bytes
from .layer import MAX_FRAMES, ConvLayer, ConvOutput, ConvWeights
from .method import Blocks, ConvCall, Method, PackedLayer
from .pack_weights import StepLayout, fold_upsampling, near_taps_of, pack_variant, pack_weights, pad_to_tiles
from .params import MAX_FRAME_SPLIT, MAX_TIME_TAPS, Geometry, ProblemParams, geometry_of
from .pixel_patches import Patches, gather_patches, patches_variant
from .problem import Problem, Tile, problem_of, streaming_problem

Launcher = Callable[[tuple[int, ...], ProblemParams], None]

SELF_TEST_LAYER = ConvLayer(in_channels=40, out_channels=96, time_taps=3, space_taps=3, norm=True)
"""It takes Wan 2.1's main kernel."""
_SELF_TEST_UPSAMPLING = ConvLayer(40, 256, 1, 3, upsample=True, norm=True)
_SELF_TEST_SQUARES = replace(SELF_TEST_LAYER, out_channels=256)

# The kernels count tiles, positions and one column's weights in 32 bits, with room for a tile's overhang.
_MAX_COUNT = 2**30


def _check_layer(layer: ConvLayer) -> None:
    if layer.time_taps > MAX_TIME_TAPS or (layer.space_taps % 2 == 0 and layer.stride == 1):
        size = f"{layer.time_taps}x{layer.space_taps}x{layer.space_taps}"
        raise UnsuitedRouteError(f"it cannot stream a {size} convolution")
    if layer.frame_split > MAX_FRAME_SPLIT:
        raise UnsuitedRouteError(f"it splits a frame into at most {MAX_FRAME_SPLIT}, not {layer.frame_split}")
    if layer.upsample and (layer.space_taps, layer.filters, layer.padding_mode) != (3, layer.out_channels, "zeros"):
        raise UnsuitedRouteError("it folds upsampling only into a zero-padded 3x3 convolution that splits nothing")
    if layer.norm_groups and layer.out_channels > MOST_CHANNELS:
        raise UnsuitedRouteError(f"its GroupNorm takes at most {MOST_CHANNELS} channels, not {layer.out_channels}")


def _check_counts(problem: Problem, tile: Tile) -> None:
    reaches = (a.input + a.output * a.stride + a.taps * a.dilation + a.padding for a in problem.axes)
    frames, pixels = problem.items * problem.time.input, problem.y.input * problem.x.input
    counts = (*reaches, frames, pixels, tile.count(problem), tile.weights_in_tile(problem) // 32)
    if max(counts) > _MAX_COUNT:
        raise UnsuitedRouteError("the problem has more than 2^30 tiles, frames or pixels per frame; split it")


class KernelRoute(Hardware):
    """Implements `ConvRoute`, and the bare convolution of whole tensors."""

    self_test_layer: ClassVar[ConvLayer] = SELF_TEST_LAYER
    attention_shared_bytes: ClassVar[int] = 0
    """What the attention kernel may take. With 0, the route has none."""
    has_squares: ClassVar[bool] = False
    """Whether `method` takes that arithmetic."""

    @abc.abstractmethod
    def choose_tile(self, problem: Problem) -> Tile:
        """Or raise UnsuitedRouteError. The choice never depends on the size of the frames."""

    @abc.abstractmethod
    def variant(self, tile: Tile) -> Variant: ...

    @abc.abstractmethod
    def step_layout(self, tile: Tile) -> StepLayout: ...

    @abc.abstractmethod
    def launcher(self, problem: Problem, tile: Tile, listed: bool) -> Launcher:
        """It takes the addresses of a list of frames, or of one whole clip, as `listed` says."""

    def blocks_together(self, tile: Tile) -> int:
        """On one multiprocessor."""
        return 1

    def load(self) -> None:
        self.prepare([])

    def fastest_arithmetic(self, problem: Problem, fits_fp16: bool) -> Arithmetic:
        """For operands that are known to fit fp16, or are not."""
        return DIRECT

    def fastest_upsampling(self, layer: ConvLayer) -> Arithmetic:
        return DIRECT

    def method(self, layer: ConvLayer, arithmetic: Arithmetic = DIRECT) -> "KernelMethod":
        return method_of(KernelMethod, self, layer, arithmetic)

    def fused_attention(self, channels: int) -> FusedAttention | None:
        serves = self.attention_shared_bytes and channels in HEAD_WIDTHS
        return FusedAttention(self.target, channels, self.attention_shared_bytes) if serves else None

    def self_test_method(self, arithmetic: Arithmetic) -> "KernelMethod":
        layer = _SELF_TEST_UPSAMPLING if arithmetic.box_sums else self.self_test_layer
        layer = _SELF_TEST_SQUARES if arithmetic.squares else layer
        # Row pairs have a kernel without the shift, which is the one that Wan takes.
        return self.method(replace(layer, zero_shift=True) if arithmetic.row_pairs else layer, arithmetic)

    def variants_for(self, methods: Iterable[Method]) -> frozenset[Variant]:
        """The self-tests' are among them, so that a first decode waits for one round of compiling."""
        own = {method for method in methods if isinstance(method, KernelMethod)}
        own |= set(map(self.self_test_method, {DIRECT, *(method.arithmetic for method in own)}))
        helpers = {variant(self.target) for variant in (norm_variant, pack_variant, enlarge_variant, patches_variant)}
        helpers.update(*(group_norm_variants(method.route.target) for method in own if method.layer.norm_groups))
        return frozenset(helpers.union(*(method.variants for method in own)))

    def prepare(self, layers: Iterable[ConvLayer]) -> None:
        self.prepare_methods(map(self.method, layers))

    def prepare_methods(self, methods: Iterable[Method], attentions: Iterable[FusedAttention] = ()) -> None:
        load_all(_variants_for(self, tuple(methods)) | {attention.variant for attention in attentions}, self.device)

    def enlarge(self, small: torch.Tensor, large: torch.Tensor) -> None:
        enlarge(self.target, small, large)

    def gather_patches(self, picture: torch.Tensor, patches: Patches, frame: torch.Tensor) -> None:
        gather_patches(self.target, picture, patches, frame)

    def prepare_clip(self, problem: Problem) -> None:
        """Get ready for `convolve_clip`, or raise RouteError with the reason."""
        _, variants = _clip_kernels(self, problem)
        load_all(variants, self.device)

    def convolve_clip(
        self,
        problem: Problem,
        clip: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        output: torch.Tensor,
    ) -> None:
        """Tensors have torch's shapes. `output` is dense, channels-first or channels-last."""
        tile, launch = _clip_launch(self, problem)
        packed = pack_weights(self.target, problem, tile, self.step_layout(tile), weight)
        if bias is None:
            bias = weight.new_zeros(tile.weight_tiles(problem) * tile.channels, dtype=torch.float32)
        else:
            bias = pad_to_tiles(bias, problem, tile)
        item, channel, frame, _, pixel = output.stride()
        geometry = geometry_of(problem, tile, (item, frame, channel, pixel), listed=False)
        params = ProblemParams(geometry, raw=addresses([output]), weights=packed.data_ptr(), bias=bias.data_ptr())
        source = channels_last(self.target, clip.to(tile.arithmetic.operand_dtype(self.dtype)), problem.groups)
        launch(addresses([source]), params)


@dataclass(frozen=True, eq=False)
class KernelMethod(Method):
    route: KernelRoute
    layer: ConvLayer
    tile: Tile

    @property
    def arithmetic(self) -> Arithmetic:
        return self.tile.arithmetic

    @property
    def _problem(self) -> Problem:
        return problem_of(self.layer, self.arithmetic)

    @property
    def variant(self) -> Variant:
        return self.route.variant(self.tile)

    @property
    def variants(self) -> tuple[Variant, ...]:
        """Those of all its kernels, except the ones that every route loads."""
        return (self.variant,)

    @property
    def packing(self) -> Hashable:
        return self.route, self.layer, self.tile

    @functools.cached_property
    def blocks(self) -> Blocks:
        route, tile, multiprocessors = self.route, self.tile, self.route.card.multiprocessors
        counts = tile.weight_tiles(self._problem), multiprocessors * route.blocks_together(tile)
        speed, frames = route.relative_speed * H100_MULTIPROCESSORS / multiprocessors, 1 + self.arithmetic.frame_pairs
        return Blocks(tile.height, tile.width, *counts, self.arithmetic.relative_time, speed, frames)

    @property
    def packed_bytes(self) -> tuple[int, int, int]:
        problem, tile = self._problem, self.tile
        weights = tile.weight_tiles(problem) * tile.weights_in_tile(problem)
        row = tile.channel_tiles(problem) * tile.channels * bytes_of(torch.float32)
        return weights * bytes_of(self.route.dtype), problem.phases * row, 2 * row

    def scratch_bytes(self, height: int, width: int, time_taps: int) -> int:
        return MAX_FRAMES * (1 + height * self.layer.scale) * totals_bytes(self.layer.norm_groups)

    def pack(self, weights: ConvWeights) -> PackedLayer:
        route, problem, tile, (weight, bias, affine) = self.route, self._problem, self.tile, weights
        if self.layer.upsample:
            weight, bias = self._in_phases(weight, bias)
        elif self.layer.near_taps:
            weight = near_taps_of(weight)
        packed = pack_weights(route.target, problem, tile, route.step_layout(tile), weight)
        return PackedLayer(self, ConvWeights(packed, *(pad_to_tiles(rows, problem, tile) for rows in (bias, affine))))

    def _in_phases(self, weight: torch.Tensor, bias: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """An upsampling's, for the four 2x2 convolutions of the small frame."""
        return fold_upsampling(weight.float()), bias.repeat(4)

    def convolve(self, weights: ConvWeights, call: ConvCall) -> None:
        layer, target, (raw, normed) = self.layer, self.route.target, call.output
        if not layer.norm or (not layer.norm_groups and self._fuses_norm(call)):
            self._launch(weights, call, call.output)
            return
        sums = raw or normed
        self._launch(weights, call, ConvOutput(sums, []))
        if layer.norm_groups:
            group_norm(target, layer, sums, normed, weights.affine, call.band)
        else:
            channel_norm(target, layer, sums, normed, weights.affine)

    def _fuses_norm(self, call: ConvCall) -> bool:
        """The epilogue can normalise only where one tile holds all of a pixel's channels."""
        return self.layer.out_channels <= self.tile.channels

    def _launch(self, weights: ConvWeights, call: ConvCall, output: ConvOutput) -> None:
        (history, frames, residuals, _, corner, *_), (raw, normed) = call, output
        sizes = frames[0].shape, (raw or normed)[0].shape, corner, len(history), len(frames)
        odd_start = call.ends_pair if self.arithmetic.frame_pairs else (call.first_row + corner[0]) % 2 == 1
        launch, geometry = _streaming_launch(self, *sizes, odd_start)
        params = ProblemParams(geometry, addresses(residuals), addresses(raw), addresses(normed), *addresses(weights))
        launch(addresses(history + frames), params)


# Equal layers get the same method, and so share the launches that have been worked out for it.
@functools.lru_cache(maxsize=1024)
def method_of(kind: type[KernelMethod], route: KernelRoute, layer: ConvLayer, arithmetic: Arithmetic) -> KernelMethod:
    _check_layer(layer)
    return kind(route, layer, route.choose_tile(problem_of(layer, arithmetic)))


# The GPU is idle while a decode prepares, which shows in a still image's time.
_variants_for = functools.lru_cache(maxsize=64)(KernelRoute.variants_for)


# A small conv3d is bound by the host, and a network repeats the same few.
@functools.lru_cache(maxsize=1024)
def _clip_kernels(route: KernelRoute, problem: Problem) -> tuple[Tile, frozenset[Variant]]:
    tile = route.choose_tile(problem)
    _check_counts(problem, tile)
    return tile, route.variants_for([route.self_test_method(problem.arithmetic)]) | {
        route.variant(tile),
        channels_last_variant(route.target),
    }


@functools.lru_cache(maxsize=1024)
def _clip_launch(route: KernelRoute, problem: Problem) -> tuple[Tile, Launcher]:
    tile, _ = _clip_kernels(route, problem)
    return tile, route.launcher(problem, tile, listed=False)


# A decode repeats the same few launches, and working one out takes longer than a small tile runs.
@functools.lru_cache(maxsize=4096)
def _streaming_launch(
    method: KernelMethod,
    input_shape: torch.Size,
    output_shape: torch.Size,
    corner: tuple[int, int],
    history: int,
    frames: int,
    odd_start: bool,
) -> tuple[Launcher, Geometry]:
    layer, tile = method.layer, method.tile
    problem = streaming_problem(layer, input_shape, output_shape, corner, history, frames, tile.arithmetic, odd_start)
    pixel_stride = layer.out_channels if layer.float_output else round_up(layer.out_channels, RUN)
    geometry = geometry_of(problem, tile, (0, 0, 1, pixel_stride), True, layer.silu, layer.fp16_normed, layer.epsilon)
    return method.route.launcher(problem, tile, listed=True), geometry
