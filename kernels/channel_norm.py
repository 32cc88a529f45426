"""Launches the stand-alone channel norm, for layers too wide for the convolution's epilogue."""

import ctypes
import functools

import torch

from .compiler import Variant
from .frames import RUN, addresses, ceil_div
from .launch import load_kernel
from .target import Target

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
def norm_variant(target: Target) -> Variant:
    defines = {
        "MAX_FRAMES": _MAX_FRAMES,
        "THREADS": _THREADS,
        "PIXEL_LANES": _LANES,
        "PARAMS_BYTES": ctypes.sizeof(_Params),
    }
    return target.variant("channel_norm", defines)


def channel_norm(
    target: Target, frames: list[torch.Tensor], outputs: list[torch.Tensor], gain: torch.Tensor, silu: bool
) -> None:
    """Normalise frames in the kernels' layout into `outputs`, which may be the frames themselves."""
    height, width, channels = frames[0].shape
    pixels = height * width
    params = _Params(addresses(frames), addresses(outputs), gain.data_ptr(), pixels, ceil_div(channels, RUN), silu)
    kernel = load_kernel(norm_variant(target), frames[0].device)
    kernel.launch((ceil_div(pixels, _THREADS // _LANES), len(frames)), _THREADS, params)
