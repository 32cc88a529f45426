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
