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

inline void copy_async_if(bool wanted, uint4* destination, const void* source, bool as_zeros) {
  if (wanted) copy_async(destination, source, as_zeros);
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
