"""Launches the stand-alone channel norm, for layers too wide for the convolution's epilogue."""

import ctypes
import functools

import torch

from ..layout.frames import RUN, addresses, ceil_div
from ..runtime.compiler import Variant
from ..runtime.launch import fields, load_kernel
from ..runtime.target import Target
from .layer import ConvLayer

_MAX_FRAMES = 16
_THREADS, _LANES = 128, 16


class _Params(ctypes.Structure):
    _fields_ = (
        ("input", ctypes.c_void_p * _MAX_FRAMES),
        ("output", ctypes.c_void_p * _MAX_FRAMES),
        *fields(ctypes.c_void_p, "gain shift"),
        ("pixels", ctypes.c_int64),
        ("runs", ctypes.c_int),
        *fields(ctypes.c_int, "silu as_fp16"),
        ("epsilon", ctypes.c_float),
    )


@functools.cache
def norm_variant(target: Target) -> Variant:
    defines = {
        "MAX_FRAMES": _MAX_FRAMES,
        "THREADS": _THREADS,
        "PIXEL_LANES": _LANES,
        "PARAMS_BYTES": ctypes.sizeof(_Params),
    }
    return target.variant("channel_norm", defines)


def channel_norm(
    target: Target, layer: ConvLayer, frames: list[torch.Tensor], outputs: list[torch.Tensor], affine: torch.Tensor
) -> None:
    """Normalise frames in the kernels' layout into `outputs`, which may be the frames themselves."""
    height, width, channels = frames[0].shape
    pixels = height * width
    gain, runs = affine.data_ptr(), ceil_div(channels, RUN)
    shift = gain + affine.stride(0) * affine.element_size()
    params = _Params(
        addresses(frames), addresses(outputs), gain, shift, pixels, runs, layer.silu, layer.fp16_normed, layer.epsilon
    )
    kernel = load_kernel(norm_variant(target), frames[0].device)
    kernel.launch((ceil_div(pixels, _THREADS // _LANES), len(frames)), _THREADS, params)
