"""GroupNorm, whose statistics span a whole frame: the kernels' launches, and their twin in torch."""

import ctypes
import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F

from ..layout.frames import RUN, addresses, bytes_of, ceil_div
from ..runtime.compiler import Variant
from ..runtime.launch import fields, load_kernel
from ..runtime.target import Target
from .layer import MAX_FRAMES, ConvLayer

_THREADS, _PIXELS_PER_THREAD = 256, 16
MOST_CHANNELS = _THREADS * RUN


class Band(NamedTuple):
    """For a call that has only some of each frame's rows. Every band is first summed, from the top down."""

    totals: torch.Tensor
    """From `new_totals`, for the call's frames."""
    frame_pixels: int
    summed_rows: range | None = None
    """With these rows of the output, the call adds them to the totals, and normalises nothing."""


def totals_bytes(groups: int) -> int:
    """For one frame, or one row."""
    return groups * 2 * bytes_of(torch.float64)


def new_totals(frames: int, groups: int, device: torch.device) -> torch.Tensor:
    """Each group's sum and sum of squares. Apple's GPUs have no fp64."""
    with torch.inference_mode(False):
        return torch.zeros(frames, groups, 2, dtype=torch.float64, device="cpu" if device.type == "mps" else device)


class _Params(ctypes.Structure):
    _fields_ = (
        *fields(ctypes.c_void_p * MAX_FRAMES, "input output"),
        *fields(ctypes.c_void_p, "row_sums totals gain shift"),
        ("weight", ctypes.c_double),
        *fields(ctypes.c_int, "rows width runs groups group_channels continues silu as_fp16"),
        ("epsilon", ctypes.c_float),
    )


class _Variants(NamedTuple):
    group_row_sums: Variant
    group_totals: Variant
    group_norm: Variant


@functools.cache
def group_norm_variants(target: Target) -> _Variants:
    def variant(name: str, floats_per_thread: int) -> Variant:
        shared_bytes = _THREADS * floats_per_thread * bytes_of(torch.float32)
        defines = {
            "MAX_FRAMES": MAX_FRAMES,
            "THREADS": _THREADS,
            "PIXELS_PER_THREAD": _PIXELS_PER_THREAD,
            "SHARED_BYTES": shared_bytes,
            "PARAMS_BYTES": ctypes.sizeof(_Params),
        }
        return target.variant(name, defines, shared_bytes=shared_bytes, file="group_norm")

    return _Variants(*map(variant, _Variants._fields, (3 * RUN, 4, 2)))


def group_norm(
    target: Target,
    layer: ConvLayer,
    frames: Sequence[torch.Tensor],
    outputs: Sequence[torch.Tensor],
    affine: torch.Tensor,
    band: Band | None,
) -> None:
    """Normalise frames in the kernels' layout into `outputs`, which may be the frames themselves."""
    (height, width, channels), device, groups = frames[0].shape, frames[0].device, layer.norm_groups
    sum_rows, add_up, normalise = (load_kernel(variant, device) for variant in group_norm_variants(target))
    summed = band.summed_rows if band else range(height)
    if band and summed:
        frames = [frame[summed.start : summed.stop] for frame in frames]
    rows, runs, gain = len(frames[0]), ceil_div(channels, RUN), affine.data_ptr()
    # The totals of whole frames come first, and then the rows' sums.
    sums = torch.empty(len(frames) * (1 + rows), groups, 2, dtype=torch.float64, device=device)
    params = _Params(
        addresses(frames), addresses(outputs), sums.data_ptr() + len(frames) * totals_bytes(groups),
        (band.totals if band else sums).data_ptr(), gain, gain + affine.stride(0) * affine.element_size(),
        groups / channels / (band.frame_pixels if band else height * width), rows, width, runs,
        groups, channels // groups, band is not None, layer.silu, layer.fp16_normed, layer.epsilon,
    )  # fmt: skip
    if summed:
        sum_rows.launch((rows, len(frames)), _THREADS, params)
        add_up.launch((groups, len(frames)), _THREADS, params)
    if not (band and summed):
        normalise.launch((ceil_div(rows * width, _THREADS // runs * _PIXELS_PER_THREAD), len(frames)), _THREADS, params)


def group_norm_in_torch(
    layer: ConvLayer, frame: torch.Tensor, output: torch.Tensor, affine: torch.Tensor, band: Band | None
) -> None:
    """Of one frame in fp32 or wider, which it overwrites. A band's totals are that frame's, (groups, 2)."""
    grouped, summed = frame.unflatten(2, (layer.norm_groups, -1)), band and band.summed_rows
    if band and not summed:
        mean, mean_square = (band.totals / (band.frame_pixels * grouped.shape[3])).unbind(1)
        variance, mean = (mean_square - mean**2).clamp_min(0).to(frame), mean.to(frame)
    else:
        grouped = grouped[summed.start : summed.stop] if summed else grouped
        variance, mean = torch.var_mean(grouped, (0, 1, 3), correction=0)
    if band and summed:
        variance, mean = (part.to(band.totals.device).double() for part in (variance, mean))
        band.totals.add_(torch.stack([mean, variance + mean**2], 1), alpha=grouped[:, :, 0].numel())
        return
    gain, shift = affine
    grouped.sub_(mean[:, None]).mul_(gain.view(layer.norm_groups, -1) * (variance[:, None] + layer.epsilon).rsqrt())
    frame.add_(shift)
    output.copy_(F.silu(frame, inplace=True) if layer.silu else frame)
