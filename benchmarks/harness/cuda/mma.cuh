// Takes the place of the kernels' header of this name, and gives any card a GeForce's ratio of tensor rates.
//
// Each product is followed by idle ones, which multiply by zero: one if it sums in fp16, and three if in fp32. On an
// H100 that leaves about an RTX 4090's two rates. They add to the same sums, so they take no registers of their own.
#pragma once

#include "basics.cuh"

namespace full_rate {
#include "full_rate_mma.cuh"
}

// A literal zero would be made anew before each product, which takes as long as the product.
__device__ uint2 stored_zeros;
DEVICE uint2 zeros() {
  uint2 words;
  const auto address = __cvta_generic_to_global(&stored_zeros);
  asm("ld.global.nc.v2.u32 {%0, %1}, [%2];" : "=r"(words.x), "=r"(words.y) : "l"(address));
  return words;
}

DEVICE constexpr int idle_products(const u32*) { return 1; }
DEVICE constexpr int idle_products(const float*) { return 3; }

template <class Sum>
DEVICE void mma_16x8x8(Sum* sums, u32 a_top, u32 a_bottom, u32 b) {
  full_rate::mma_16x8x8(sums, a_top, a_bottom, b);
#pragma unroll
  for (int i = 0; i < idle_products(sums); i++) full_rate::mma_16x8x8(sums, a_top, a_bottom, zeros().x);
}

template <class Sum>
DEVICE void mma_16x8x16(Sum* sums, uint4 a, u32 b_first, u32 b_second) {
  full_rate::mma_16x8x16(sums, a, b_first, b_second);
#pragma unroll
  for (int i = 0; i < idle_products(sums); i++) full_rate::mma_16x8x16(sums, a, zeros().x, zeros().y);
}
