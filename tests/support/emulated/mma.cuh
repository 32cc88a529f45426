// Stands in for the kernels' header of this name, with the fragment layouts of the PTX manual.
#pragma once

#include "numerics.cuh"

inline float2 unpack_operands(u32 bits) { return OPERANDS == FP16 ? halves_to_floats(bits) : unpack_pair(bits); }

// Adds this lane's share of a product that is 8 * RUNS deep. `a` has a top and a bottom register for each run.
// The last lane to hand in its operands multiplies for the whole warp, a row at a time.
template <int RUNS>
void add_warp_product(float* sums, const u32 (&a)[2 * RUNS], const u32 (&b)[RUNS]) {
  typedef float Row __attribute__((vector_size(8 * sizeof(float)), aligned(sizeof(float))));
  static float left[16][8 * RUNS], right[8 * RUNS][8], product[16][8];
  const unsigned line = threadIdx.x % 32 / 4, pair = threadIdx.x % 4 * 2;
#pragma GCC unroll 2
  for (int run = 0; run < RUNS; run++) {
    const float2 top = unpack_operands(a[2 * run]), bottom = unpack_operands(a[2 * run + 1]);
    const float2 column = unpack_operands(b[run]);
    const unsigned k = 8 * run + pair;
    left[line][k] = top.x, left[line][k + 1] = top.y;
    left[line + 8][k] = bottom.x, left[line + 8][k + 1] = bottom.y;
    right[k][line] = column.x, right[k + 1][line] = column.y;
  }
  if (threadIdx.x % 32 == 31) {
    for (int row = 0; row < 16; row++) {
      Row sum = {};
#pragma GCC unroll 16
      for (int k = 0; k < 8 * RUNS; k++) sum += left[row][k] * *reinterpret_cast<Row*>(right[k]);
      *reinterpret_cast<Row*>(product[row]) = sum;
    }
  }
  yield(Waiting::FOR_WARP);
  sums[0] += product[line][pair], sums[1] += product[line][pair + 1];
  sums[2] += product[line + 8][pair], sums[3] += product[line + 8][pair + 1];
}

OUT_OF_LINE void mma_16x8x8(float* sums, u32 a_top, u32 a_bottom, u32 b) {
  add_warp_product<1>(sums, {a_top, a_bottom}, {b});
}

OUT_OF_LINE void mma_16x8x16(float* sums, uint4 a, u32 b_first, u32 b_second) {
  add_warp_product<2>(sums, {a.x, a.y, a.z, a.w}, {b_first, b_second});
}

// Sums in fp16 are rounded once for each instruction.
template <int RUNS>
void add_warp_product(u32* sums, const u32 (&a)[2 * RUNS], const u32 (&b)[RUNS]) {
  const float2 top = halves_to_floats(sums[0]), bottom = halves_to_floats(sums[1]);
  float wide[4] = {top.x, top.y, bottom.x, bottom.y};
  add_warp_product<RUNS>(wide, a, b);
  sums[0] = floats_to_halves(wide[0], wide[1]), sums[1] = floats_to_halves(wide[2], wide[3]);
}

OUT_OF_LINE void mma_16x8x8(u32* sums, u32 a_top, u32 a_bottom, u32 b) {
  add_warp_product<1>(sums, {a_top, a_bottom}, {b});
}

OUT_OF_LINE void mma_16x8x16(u32* sums, uint4 a, u32 b_first, u32 b_second) {
  add_warp_product<2>(sums, {a.x, a.y, a.z, a.w}, {b_first, b_second});
}
