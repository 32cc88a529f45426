// Stands in for the kernels' header of this name, with the fragment layouts of the PTX manual.
#pragma once

#include "numerics.cuh"

inline uint4 load_matrices(const uint4* row) {
  const uint4* const* rows = exchange(row);
  const auto part = [&](int matrix) {
    return reinterpret_cast<const u32*>(rows[8 * matrix + threadIdx.x % 32 / 4])[threadIdx.x % 4];
  };
  return {part(0), part(1), part(2), part(3)};
}

inline uint4 load_transposed_matrices(const uint4* row) {
  const uint4* const* rows = exchange(row);
  const auto part = [&](int matrix) {
    const auto value = [&](int i) -> u32 {
      return reinterpret_cast<const unsigned short*>(rows[8 * matrix + threadIdx.x % 4 * 2 + i])[threadIdx.x % 32 / 4];
    };
    return value(0) | value(1) << 16;
  };
  return {part(0), part(1), part(2), part(3)};
}

inline void mma_16x8x8(float* sums, u32 a_top, u32 a_bottom, u32 b) {
  struct Operands { float2 a[2], b; };
  const Operands* lanes = exchange(Operands{{unpack_pair(a_top), unpack_pair(a_bottom)}, unpack_pair(b)});
  for (int i = 0; i < 4; i++) {
    const int row = threadIdx.x % 32 / 4, column = threadIdx.x % 4 * 2 + i % 2;
    for (int pair = 0; pair < 4; pair++) {
      const float2 left = lanes[4 * row + pair].a[i / 2], right = lanes[4 * column + pair].b;
      sums[i] += left.x * right.x + left.y * right.y;
    }
  }
}

inline void mma_16x8x16(float* sums, uint4 a, u32 b_first, u32 b_second) {
  mma_16x8x8(sums, a.x, a.y, b_first);
  mma_16x8x8(sums, a.z, a.w, b_second);
}

// A copy spoils its destination at once and fills it as late as it may, so that both kinds of missing wait show.
struct PendingCopy {
  uint4 *destination, bits;
  int age;
};
static std::vector<PendingCopy> pending_copies[256];

inline void copy_async(uint4* destination, const void* source, bool as_zeros) {
  pending_copies[threadIdx.x].push_back({destination, as_zeros ? uint4{} : *static_cast<const uint4*>(source), 0});
  *destination = {~0u, ~0u, ~0u, ~0u};
}

template <int PENDING>
void wait_for_async_copies() {
  std::vector<PendingCopy> left;
  for (const auto& [destination, bits, age] : pending_copies[threadIdx.x])
    if (age < PENDING) left.push_back({destination, bits, age + 1});
    else *destination = bits;
  pending_copies[threadIdx.x] = left;
}
