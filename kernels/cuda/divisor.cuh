// Division by a number that the host knows. A plain one takes twenty dependent instructions, and a tile needs eight.
#pragma once

#include "basics.cuh"

struct Divisor {
  u32 value, multiplier, shift;

  // `number` is below 2^31.
  DEVICE u32 quotient(u32 number) const { return (u32(u64(number) * multiplier >> 32) + number) >> shift; }
};
