"""A divisor as divisor.cuh takes it, by Granlund and Montgomery's method."""

import ctypes

from ..runtime.launch import fields


class Divisor(ctypes.Structure):
    _fields_ = fields(ctypes.c_uint32, "value multiplier shift")


def divisor_of(value: int) -> Divisor:
    shift = (value - 1).bit_length()
    return Divisor(value, 2**32 * (2**shift - value) // value + 1, shift)
