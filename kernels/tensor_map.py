"""TMA descriptors of frames. CuPy does not wrap the driver call that makes them."""

import ctypes
import functools
import sys

import torch

from ..errors import RouteError

TensorMap = ctypes.c_uint64 * 16

# Values of the driver's CUtensorMap enumerations. The copy moves bits, so one 16-bit type serves bf16 and fp16.
_UINT16, _NO_INTERLEAVE, _SWIZZLE_64B, _L2_PROMOTION_128B, _FILL_WITH_ZEROS = 1, 0, 2, 2, 0
_MAP_ALIGNMENT = 64


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def frame_map(frame: torch.Tensor, box: tuple[int, int, int]) -> ctypes.Array[ctypes.c_uint64]:
    """Describe a 16-bit (H, W, C) frame that is read in boxes of (channels, width, height)."""
    return _encode(frame.data_ptr(), frame.shape, frame.stride(), box)


# The allocator hands out the same few addresses again and again, and a map depends on nothing but these values.
@functools.lru_cache(maxsize=4096)
def _encode(
    address: int, shape: tuple[int, ...], strides: tuple[int, ...], box: tuple[int, int, int]
) -> ctypes.Array[ctypes.c_uint64]:
    storage = ctypes.create_string_buffer(ctypes.sizeof(TensorMap) + _MAP_ALIGNMENT)
    tensor_map = TensorMap.from_buffer(storage, -ctypes.addressof(storage) % _MAP_ALIGNMENT)
    status = _driver().cuTensorMapEncodeTiled(
        tensor_map, _UINT16, len(shape), ctypes.c_void_p(address),
        (ctypes.c_uint64 * 3)(*reversed(shape)), (ctypes.c_uint64 * 2)(2 * strides[1], 2 * strides[0]),
        (ctypes.c_uint32 * 3)(*box), (ctypes.c_uint32 * 3)(1, 1, 1),
        _NO_INTERLEAVE, _SWIZZLE_64B, _L2_PROMOTION_128B, _FILL_WITH_ZEROS,
    )  # fmt: skip
    if status != 0:
        raise RouteError(f"the driver refused to describe a frame of shape {tuple(shape)} (CUDA error {status})")
    return tensor_map
