"""Launches the stand-alone channel norm, for layers too wide for the convolution's epilogue."""

import ctypes
import functools

import torch

from .compiler import Variant
from .frames import RUN, addresses, ceil_div
from .launch import load_kernel

_MAX_FRAMES = 16
_THREADS, _LANES = 256, 16


class _Params(ctypes.Structure):
    _fields_ = (
        ("input", ctypes.c_void_p * _MAX_FRAMES),
        ("output", ctypes.c_void_p * _MAX_FRAMES),
        ("gain", ctypes.c_void_p),
        ("pixels", ctypes.c_int64),
        ("runs", ctypes.c_int),
        ("silu", ctypes.c_int),
    )


@functools.cache
def norm_variant(architecture: str, dtype: torch.dtype) -> Variant:
    defines = {
        "ELEMENT_IS_BF16": int(dtype == torch.bfloat16),
        "MAX_FRAMES": _MAX_FRAMES,
        "THREADS": _THREADS,
        "PIXEL_LANES": _LANES,
        "PARAMS_BYTES": ctypes.sizeof(_Params),
    }
    return Variant("channel_norm", architecture, tuple(defines.items()))


def channel_norm(
    architecture: str, frames: list[torch.Tensor], outputs: list[torch.Tensor], gain: torch.Tensor, silu: bool
) -> None:
    """Normalise frames in the kernels' layout into `outputs`, which may be the frames themselves."""
    height, width, channels = frames[0].shape
    pixels = height * width
    params = _Params(addresses(frames), addresses(outputs), gain.data_ptr(), pixels, ceil_div(channels, RUN), silu)
    kernel = load_kernel(norm_variant(architecture, frames[0].dtype), frames[0].device)
    kernel.launch((ceil_div(pixels, _THREADS // _LANES), len(frames)), _THREADS, params)
