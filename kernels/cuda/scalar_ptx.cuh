// Single-thread instructions that C++ cannot reach without the toolkit's headers.
#pragma once

#include "basics.cuh"

// The same value, which the optimiser can neither take apart again nor match with an earlier one.
DEVICE i64 opaque(i64 value) {
  asm volatile("" : "+l"(value));
  return value;
}

DEVICE unsigned short float_to_half(float value) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

DEVICE float2 halves_to_floats(u32 bits) {
  float2 pair;
  asm("{ .reg .f16 low, high; mov.b32 {low, high}, %2; cvt.f32.f16 %0, low; cvt.f32.f16 %1, high; }"
      : "=f"(pair.x), "=f"(pair.y)
      : "r"(bits));
  return pair;
}

// a + SIGN * b, for two halves at once.
template <int SIGN>
DEVICE u32 add_halves(u32 a, u32 b) {
  u32 sum;
  if (SIGN > 0) asm("add.f16x2 %0, %1, %2;" : "=r"(sum) : "r"(a), "r"(b));
  else asm("sub.f16x2 %0, %1, %2;" : "=r"(sum) : "r"(a), "r"(b));
  return sum;
}

// The rest needs sm_80.

// Only Hopper can add these without multiplying.
template <int SIGN>
DEVICE u32 add_bfloats(u32 a, u32 b) {
  u32 sum;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(sum) : "r"(b), "r"(SIGN > 0 ? 0x3f803f80u : 0xbf80bf80u), "r"(a));
  return sum;
}

DEVICE u32 floats_to_halves(float low, float high) {
  u32 bits;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  return bits;
}

DEVICE u32 floats_to_bfloats(float low, float high) {
  u32 bits;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  return bits;
}

DEVICE float fast_tanh(float value) {
  float result;
  asm("tanh.approx.f32 %0, %1;" : "=f"(result) : "f"(value));
  return result;
}

// L1 is small beside so much shared memory, and is better spent on biases and gains.
DEVICE uint4 load_past_l1(const void* source) {
  uint4 bits;
  asm volatile("ld.global.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(bits.x), "=r"(bits.y), "=r"(bits.z), "=r"(bits.w)
               : "l"(source));
  return bits;
}
