"""The three kernels that transform a Winograd convolution's weights, input and output, and their arguments."""

import ctypes
import functools
from typing import NamedTuple

import torch

from ..runtime.compiler import Variant
from ..runtime.launch import fields
from ..runtime.target import ELEMENTS, Target
from .pack_weights import PackedLayout
from .params import MAX_INPUTS, MAX_OUTPUTS
from .problem import Axis

LINES, KERNEL = 4, 3
"""A tile's lines, and the taps along each side."""
THREADS, MOST_OUTPUT_THREADS = 128, 512


class TileShape(NamedTuple):
    along_time: bool
    """Whether its lines are frames, and its sheets rows. Otherwise it is the other way round."""
    width: int = LINES

    @property
    def products(self) -> int:
        return (LINES + KERNEL - 1) * (self.width + KERNEL - 1)


IN_SPACE, ALONG_TIME, WIDE_ALONG_TIME = TileShape(False), TileShape(True), TileShape(True, 6)


class Band(ctypes.Structure):
    _fields_ = (
        *fields(ctypes.c_int * len(Axis._fields), "y x"),
        *fields(ctypes.c_uint32, "lines_before columns_before tiles_across first_tile tiles"),
    )


class WeightsParams(ctypes.Structure):
    _fields_ = (
        *fields(ctypes.c_void_p, "packed transformed"),
        ("layout", PackedLayout),
        *fields(ctypes.c_uint32, "phases out_channels words first_slab slabs"),
    )


class InputParams(ctypes.Structure):
    _fields_ = (
        ("input", ctypes.c_void_p * MAX_INPUTS),
        ("transformed", ctypes.c_void_p),
        ("band", Band),
        *fields(ctypes.c_uint32, "input_words words padding_mode"),
    )


class OutputParams(ctypes.Structure):
    _fields_ = (
        *fields(ctypes.c_void_p * MAX_OUTPUTS, "residual raw normed"),
        *fields(ctypes.c_void_p, "products bias affine"),
        ("band", Band),
        *fields(ctypes.c_uint32, "words constant_words frame_split scale lines silu fp16_normed"),
        ("epsilon", ctypes.c_float),
    )


class Transforms(NamedTuple):
    weights: Variant
    input: Variant
    output: Variant


@functools.cache
def transform_variants(target: Target, shape: TileShape, operands: torch.dtype) -> Transforms:
    def variant(name: str, params: type[ctypes.Structure], **defines: int) -> Variant:
        defines |= {
            "ALONG_TIME": int(shape.along_time),
            "TILE_WIDTH": shape.width,
            "PARAMS_BYTES": ctypes.sizeof(params),
        }
        return target.variant(f"winograd_{name}", defines, shared_bytes=defines.get("SHARED_BYTES", 0))

    sums = MOST_OUTPUT_THREADS * ctypes.sizeof(ctypes.c_float)
    return Transforms(
        variant("weights", WeightsParams, THREADS=THREADS, OPERANDS=ELEMENTS[operands]),
        variant("input", InputParams, THREADS=THREADS, MAX_INPUTS=MAX_INPUTS, OPERANDS=ELEMENTS[operands]),
        variant("output", OutputParams, MAX_THREADS=MOST_OUTPUT_THREADS, MAX_OUTPUTS=MAX_OUTPUTS, SHARED_BYTES=sums),
    )
