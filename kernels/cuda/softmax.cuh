// For rows of scores in the tensor cores' layout, where four neighbouring lanes share a row.
#pragma once

#include "basics.cuh"

DEVICE float minus_infinity() { return __uint_as_float(0xff800000u); }
DEVICE float larger(float a, float b) { return a > b ? a : b; }
DEVICE float added(float a, float b) { return a + b; }

template <float COMBINE(float, float)>
DEVICE float over_four_lanes(float value) {
  value = COMBINE(value, __shfl_xor_sync(~0u, value, 1));
  return COMBINE(value, __shfl_xor_sync(~0u, value, 2));
}
