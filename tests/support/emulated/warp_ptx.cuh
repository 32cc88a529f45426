// Stands in for the kernels' header of this name, with the fragment layouts of the PTX manual.
#pragma once

#include "numerics.cuh"

OUT_OF_LINE uint4 load_matrices(const uint4* row) {
  const uint4* const* rows = exchange(row);
  const auto part = [&](int matrix) {
    return reinterpret_cast<const u32*>(rows[8 * matrix + threadIdx.x % 32 / 4])[threadIdx.x % 4];
  };
  return {part(0), part(1), part(2), part(3)};
}

OUT_OF_LINE uint4 load_transposed_matrices(const uint4* row) {
  const uint4* const* rows = exchange(row);
  const auto part = [&](int matrix) {
    const auto value = [&](int i) -> u32 {
      return reinterpret_cast<const unsigned short*>(rows[8 * matrix + threadIdx.x % 4 * 2 + i])[threadIdx.x % 32 / 4];
    };
    return value(0) | value(1) << 16;
  };
  return {part(0), part(1), part(2), part(3)};
}

// Adds this lane's share of a product that is 8 * RUNS deep. `a` has a top and a bottom register for each run.
// The last lane to hand in its operands multiplies for the whole warp, a row at a time.
template <int RUNS>
void add_warp_product(float* sums, const u32 (&a)[2 * RUNS], const u32 (&b)[RUNS]) {
  typedef float Row __attribute__((vector_size(8 * sizeof(float)), aligned(sizeof(float))));
  static float left[16][8 * RUNS], right[8 * RUNS][8], product[16][8];
  const unsigned line = threadIdx.x % 32 / 4, pair = threadIdx.x % 4 * 2;
#pragma GCC unroll 2
  for (int run = 0; run < RUNS; run++) {
    const float2 top = unpack_pair(a[2 * run]), bottom = unpack_pair(a[2 * run + 1]), column = unpack_pair(b[run]);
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

// A copy spoils its destination at once and fills it as late as it may, so that both kinds of missing wait show.
struct PendingCopy {
  uint4 *destination, bits;
  int age;
};
struct PendingCopies {
  int count;
  PendingCopy copies[255];
};
static PendingCopies pending_copies[MOST_THREADS];

OUT_OF_LINE void copy_async(uint4* destination, const void* source, bool as_zeros) {
  auto& [count, copies] = pending_copies[threadIdx.x];
  if (count == sizeof copies / sizeof copies[0]) __builtin_trap();
  copies[count++] = {destination, as_zeros ? uint4{} : *static_cast<const uint4*>(source), 0};
  *destination = {~0u, ~0u, ~0u, ~0u};
}

template <int PENDING>
OUT_OF_LINE void wait_for_async_copies() {
  auto& [count, copies] = pending_copies[threadIdx.x];
  int left = 0;
  for (int i = 0; i < count; i++) {
    if (copies[i].age++ < PENDING) copies[left++] = copies[i];
    else *copies[i].destination = copies[i].bits;
  }
  count = left;
}
