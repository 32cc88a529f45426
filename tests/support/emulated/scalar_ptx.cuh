// Stands in for the kernels' header of this name.
#pragma once

#include "basics.cuh"

inline i64 opaque(i64 value) { return value; }
inline unsigned short float_to_half(float value) { return __builtin_bit_cast(unsigned short, _Float16(value)); }
inline float half_to_float(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }
inline float2 halves_to_floats(u32 bits) { return {half_to_float(bits), half_to_float(bits >> 16)}; }
inline u32 floats_to_halves(float low, float high) { return float_to_half(low) | u32(float_to_half(high)) << 16; }
inline u32 float_to_bfloat(float value);
inline u32 floats_to_bfloats(float low, float high) { return float_to_bfloat(low) | float_to_bfloat(high) << 16; }
inline float fast_tanh(float value) { return __builtin_tanhf(value); }
inline uint4 load_past_l1(const void* source) { return *static_cast<const uint4*>(source); }

template <int SIGN>
OUT_OF_LINE u32 add_halves(u32 a, u32 b) {
  const float2 x = halves_to_floats(a), y = halves_to_floats(b);
  return floats_to_halves(x.x + SIGN * y.x, x.y + SIGN * y.y);
}

template <int SIGN>
OUT_OF_LINE u32 add_bfloats(u32 a, u32 b) {
  const auto sum = [](u32 x, u32 y) { return __uint_as_float(x) + SIGN * __uint_as_float(y); };
  return floats_to_bfloats(sum(a << 16, b << 16), sum(a & 0xffff0000u, b & 0xffff0000u));
}
