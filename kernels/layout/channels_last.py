"""Brings a tensor of any strides into the layout that the convolution kernels read."""

import ctypes
import functools

import torch

from ..runtime.compiler import Variant
from ..runtime.launch import MAX_GRID_HEIGHT, fields, load_kernel
from ..runtime.target import Target
from .frames import RUN, ceil_div

# A warp reads 16 neighbouring pixels and writes two neighbouring runs of each: whole 32-byte sectors both ways.
_THREADS, _PIXEL_LANES, _RUNS_PER_THREAD = 256, 2, 4


class _Params(ctypes.Structure):
    _fields_ = (
        *fields(ctypes.c_void_p, "input output"),
        *fields(ctypes.c_int64, "item_stride channel_stride time_stride y_stride x_stride pixels"),
        *fields(ctypes.c_uint32, "frames height width groups group_channels group_runs"),
    )


@functools.cache
def channels_last_variant(target: Target) -> Variant:
    defines = {"THREADS": _THREADS, "PIXEL_LANES": _PIXEL_LANES, "PARAMS_BYTES": ctypes.sizeof(_Params)}
    return target.variant("channels_last", defines)


def channels_last(target: Target, clip: torch.Tensor, groups: int) -> torch.Tensor:
    """(N, C, T, H, W) -> contiguous (N, T, H, W, C'), each group padded to whole runs. A view, where it can be."""
    items, channels, frames, height, width = clip.shape
    group_channels, view = channels // groups, clip.permute(0, 2, 3, 4, 1)
    if view.is_contiguous() and group_channels % RUN == 0 and clip.data_ptr() % 16 == 0:
        return view

    group_runs, pixels = ceil_div(group_channels, RUN), clip.numel() // channels
    copy = clip.new_empty(items, frames, height, width, groups * group_runs * RUN)
    params = _Params(
        clip.data_ptr(), copy.data_ptr(), *clip.stride(), pixels,
        frames, height, width, groups, group_channels, group_runs,
    )  # fmt: skip
    run_blocks = min(MAX_GRID_HEIGHT, ceil_div(groups * group_runs, _PIXEL_LANES * _RUNS_PER_THREAD))
    kernel = load_kernel(channels_last_variant(target), clip.device)
    kernel.launch((ceil_div(pixels, _THREADS // _PIXEL_LANES), run_blocks), _THREADS, params)
    return copy
