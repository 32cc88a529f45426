"""The `sm90` route: checks, compiles and launches the Hopper convolution."""

import ctypes
import functools
from collections.abc import Iterable

import torch

from ..errors import RouteError
from .card import card_of
from .channel_norm import channel_norm, norm_variant
from .compiler import Variant, compile_all
from .conv import MAX_FRAMES, ConvLayer, ConvOutput, ConvWeights
from .conv_sm90_tiles import (
    BLOCK_K,
    HOPPER_SHARED_BYTES,
    MAX_FRAME_SPLIT,
    MAX_TIME_TAPS,
    TILE_HEIGHT,
    Tile,
    choose_tile,
)
from .conv_sm90_weights import pack_weights
from .frames import addresses, ceil_div, in_kernel_layout, new_frame
from .launch import load_kernel
from .tensor_map import TensorMap, frame_map

ARCHITECTURE = "sm_90a"
_PTX_TYPES = {torch.bfloat16: "bf16", torch.float16: "f16"}
_THREADS = 384
_MAX_INPUTS = MAX_FRAMES + MAX_TIME_TAPS - 1
_MAX_OUTPUTS = MAX_FRAMES * MAX_FRAME_SPLIT


class _Params(ctypes.Structure):
    _fields_ = (
        ("input", TensorMap * _MAX_INPUTS),
        *((name, ctypes.c_void_p * _MAX_OUTPUTS) for name in ("residual", "raw", "normed")),
        *((name, ctypes.c_void_p) for name in ("weights", "bias", "gain")),
        *((name, ctypes.c_int) for name in ("height", "width", "frames", "history", "time_taps", "k_blocks")),
        *((name, ctypes.c_int) for name in ("phases", "channel_tiles", "pixel_stride", "silu")),
    )


def _wgmma_header(channels: int, dtype: torch.dtype) -> str:
    """The instruction names each of its registers, which no C++ template can spell out."""
    count, kind = channels // 2, _PTX_TYPES[dtype]
    registers = ", ".join(f"%{i}" for i in range(count))
    sums = ", ".join(f'"+f"(sums[{i}])' for i in range(count))
    return (
        f"DEVICE void wgmma(float (&sums)[{count}], u64 a, u64 b) {{\n"
        f'  asm volatile("wgmma.mma_async.sync.aligned.m64n{channels}k16.f32.{kind}.{kind} "\n'
        f'               "{{{registers}}}, %{count}, %{count + 1}, 1, 1, 1, 0, 0;" : {sums} : "l"(a), "l"(b));\n'
        "}\n"
    )


@functools.cache
def conv_variant(tile: Tile, dtype: torch.dtype) -> Variant:
    patch_stages, weight_stages = tile.stages
    defines = {
        "ELEMENT_IS_BF16": int(dtype == torch.bfloat16),
        "TAPS": tile.taps,
        "TILE_WIDTH": tile.width,
        "TILE_HEIGHT": TILE_HEIGHT,
        "TILE_CHANNELS": tile.channels,
        "BLOCK_K": BLOCK_K,
        "PATCH_STAGES": patch_stages,
        "WEIGHT_STAGES": weight_stages,
        "SHARED_BYTES": HOPPER_SHARED_BYTES,
        "FLOAT_OUTPUT": int(tile.float_output),
        "MAX_INPUTS": _MAX_INPUTS,
        "MAX_OUTPUTS": _MAX_OUTPUTS,
        "PARAMS_BYTES": ctypes.sizeof(_Params),
    }
    headers = (("wgmma.cuh", _wgmma_header(tile.channels, dtype)),)
    return Variant("conv_sm90", ARCHITECTURE, tuple(defines.items()), headers, HOPPER_SHARED_BYTES)


def variants_for(layers: Iterable[ConvLayer], dtype: torch.dtype) -> frozenset[Variant]:
    return frozenset({norm_variant(ARCHITECTURE, dtype), *(conv_variant(choose_tile(x), dtype) for x in layers)})


@functools.cache
def _load_all(variants: frozenset[Variant], device: torch.device) -> None:
    compile_all(variants)
    for variant in variants:
        load_kernel(variant, device)


class Sm90Route:
    name = "sm90"

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        card = card_of(device)
        if card is None or card.capability != (9, 0):
            raise RouteError(f"it needs a Hopper card (H100, H200), and the device is {card.name if card else device}")
        if dtype not in _PTX_TYPES:
            raise RouteError(f"it computes in bf16 or fp16, not {dtype}")
        self.device, self.dtype, self._card = device, dtype, card

    def prepare(self, layers: Iterable[ConvLayer]) -> None:
        _load_all(variants_for(layers, self.dtype), self.device)

    def pack(self, layer: ConvLayer, weights: ConvWeights) -> ConvWeights:
        return pack_weights(layer, choose_tile(layer), weights, self.dtype)

    def convolve(
        self,
        layer: ConvLayer,
        packed: ConvWeights,
        history: list[torch.Tensor],
        frames: list[torch.Tensor],
        residuals: list[torch.Tensor],
    ) -> ConvOutput:
        inputs = [in_kernel_layout(frame, self.dtype) for frame in history + frames]
        shape = layer.output_shape(*inputs[0].shape[:2])
        count = len(frames) * layer.frame_split

        def allocate(wanted: bool) -> list[torch.Tensor]:
            if layer.float_output:
                return [inputs[0].new_empty(shape, dtype=torch.float32) for _ in range(count * wanted)]
            return [new_frame(shape, like=inputs[0]) for _ in range(count * wanted)]

        output = ConvOutput(allocate(layer.keeps_raw), allocate(layer.norm))
        if layer.norm and layer.out_channels > choose_tile(layer).channels:
            sums = output.raw or output.normed
            self._launch(layer, packed, inputs, len(history), residuals, ConvOutput(sums, []))
            channel_norm(ARCHITECTURE, sums, output.normed, packed.gain, layer.silu)
        else:
            self._launch(layer, packed, inputs, len(history), residuals, output)
        return output

    def scratch_bytes(self, layer: ConvLayer, height: int, width: int) -> int:
        return 0

    def _launch(
        self,
        layer: ConvLayer,
        packed: ConvWeights,
        inputs: list[torch.Tensor],
        history: int,
        residuals: list[torch.Tensor],
        output: ConvOutput,
    ) -> None:
        tile = choose_tile(layer)
        kernel = load_kernel(conv_variant(tile, self.dtype), self.device)
        height, width, _ = inputs[0].shape
        params = _Params(
            input=tuple(frame_map(frame, tile.patch_box) for frame in inputs),
            residual=addresses(residuals),
            raw=addresses(output.raw),
            normed=addresses(output.normed),
            weights=packed.weight.data_ptr(),
            bias=packed.bias.data_ptr(),
            gain=packed.gain.data_ptr(),
            height=height,
            width=width,
            frames=len(inputs) - history,
            history=history,
            time_taps=layer.time_taps,
            k_blocks=ceil_div(layer.in_channels, BLOCK_K),
            phases=4 if layer.upsample else layer.frame_split,
            channel_tiles=tile.count_across(layer.out_channels),
            pixel_stride=(output.raw or output.normed)[0].stride(1),
            silu=layer.silu,
        )
        # One block for each multiprocessor, and each loops over its share of the tiles.
        kernel.launch((self._card.multiprocessors, 1), _THREADS, params)
