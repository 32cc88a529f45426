"""Padding matrices with zeros, and cropping them."""

import ctypes
import functools

import torch

from ...errors import RouteError
from ...log import warn_once
from ..runtime.card import card_of
from ..runtime.compiler import Variant, architecture_for
from ..runtime.launch import Kernel, fields, load_kernel
from ..runtime.once import Once
from ..runtime.target import Target
from .frames import ceil_div

_THREADS, _BYTES_PER_THREAD = 256, 16
_MAX_SIDE = 2**31
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class _Params(ctypes.Structure):
    _fields_ = (
        *fields(ctypes.c_void_p, "input output"),
        *fields(ctypes.c_int64, "item_stride row_stride column_stride size"),
        *fields(ctypes.c_uint32, "input_rows input_columns rows columns"),
    )


@functools.cache
def resize_variant(architecture: str, element_bytes: int) -> Variant:
    defines = {"BITS": 8 * element_bytes, "THREADS": _THREADS, "PARAMS_BYTES": ctypes.sizeof(_Params)}
    # It moves bits, so the target's dtype does not matter.
    return Target(architecture, torch.float32, before_ampere=True).variant("resize", defines)


def resized_by_torch(matrices: torch.Tensor, rows: int, columns: int) -> torch.Tensor:
    # As integers, since torch lacks most operations on fp8.
    kept = matrices.view(_INTEGERS[matrices.element_size()])[:, :rows, :columns]
    result = kept.new_zeros(len(kept), rows, columns)
    result[:, : kept.shape[1], : kept.shape[2]] = kept
    return result.view(matrices.dtype)


def _resized_by(kernel: Kernel, matrices: torch.Tensor, rows: int, columns: int) -> torch.Tensor:
    items, input_rows, input_columns = matrices.shape
    result, size = matrices.new_empty(items, rows, columns), items * rows * columns
    params = _Params(
        matrices.data_ptr(), result.data_ptr(), *matrices.stride(), size, input_rows, input_columns, rows, columns
    )
    kernel.launch((ceil_div(size * matrices.element_size(), _THREADS * _BYTES_PER_THREAD), 1), _THREADS, params)
    return result


@Once
def _tested_kernel(device: torch.device, element_bytes: int) -> Kernel | None:
    card = card_of(device)
    if card is None or element_bytes > 4:
        return None
    known = (torch.arange(2 * 3 * 37, device="cpu") % 127).to(_INTEGERS[element_bytes]).view(2, 3, 37)
    try:
        kernel = load_kernel(resize_variant(architecture_for(card), element_bytes), device)
        if not torch.equal(_resized_by(kernel, known.to(device), 4, 35).cpu(), resized_by_torch(known, 4, 35)):
            raise RouteError("it failed its self-test. Report it with the output of `tacit doctor`")
    except RouteError as reason:
        warn_once(f"Padding matrices with torch, since Tacit's kernel cannot run: {reason}")
        return None
    return kernel


def resized(matrices: torch.Tensor, rows: int, columns: int) -> torch.Tensor:
    """(B, R, C) at any strides -> a new contiguous (B, rows, columns). It is quickest where the last stride is 1."""
    fits = len(matrices) * rows * columns > 0 and max(rows, columns, *matrices.shape[1:]) < _MAX_SIDE
    kernel = _tested_kernel(matrices.device, matrices.element_size()) if fits else None
    return _resized_by(kernel, matrices, rows, columns) if kernel else resized_by_torch(matrices, rows, columns)
