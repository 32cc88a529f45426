"""TMA descriptors. CuPy does not wrap the driver call that makes them."""

import ctypes
import functools
import sys
from typing import NamedTuple

from ...errors import RouteError

TensorMap = ctypes.c_uint64 * 16

# Values of the driver's CUtensorMap enumerations. The copy moves bits, so one 16-bit type serves bf16 and fp16.
_UINT16, _NO_INTERLEAVE, _L2_PROMOTION_128B, _FILL_WITH_ZEROS = 1, 0, 2, 0
_SWIZZLE_BY_ROW_BYTES = {64: 2, 128: 3}
_MAP_ALIGNMENT = 64


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


class BoxedTensor(NamedTuple):
    """A 16-bit tensor and the boxes in which it is read. It has five axes, the contiguous one first."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    """In elements, and without the first, which is 1."""
    box: tuple[int, ...]
    box_strides: tuple[int, ...]


# The allocator hands out the same few addresses again and again, and a map depends on nothing but these values.
@functools.lru_cache(maxsize=4096)
def tensor_map_of(address: int, tensor: BoxedTensor) -> ctypes.Array[ctypes.c_uint64]:
    storage = ctypes.create_string_buffer(ctypes.sizeof(TensorMap) + _MAP_ALIGNMENT)
    tensor_map = TensorMap.from_buffer(storage, -ctypes.addressof(storage) % _MAP_ALIGNMENT)
    status = _driver().cuTensorMapEncodeTiled(
        tensor_map, _UINT16, len(tensor.shape), ctypes.c_void_p(address),
        (ctypes.c_uint64 * 5)(*tensor.shape), (ctypes.c_uint64 * 4)(*(2 * stride for stride in tensor.strides)),
        (ctypes.c_uint32 * 5)(*tensor.box), (ctypes.c_uint32 * 5)(*tensor.box_strides),
        _NO_INTERLEAVE, _SWIZZLE_BY_ROW_BYTES[2 * tensor.box[0]], _L2_PROMOTION_128B, _FILL_WITH_ZEROS,
    )  # fmt: skip
    if status != 0:
        raise RouteError(f"the driver refused to describe the input {tensor} (CUDA error {status})")
    return tensor_map
