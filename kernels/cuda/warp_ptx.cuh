// Turing's and Ampere's tensor-core and copy instructions.
#pragma once

#include "basics.cuh"

DEVICE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// Four 8x8 matrices of 16-bit values. Lanes 8i to 8i + 7 give the rows of matrix i.
DEVICE uint4 load_matrices(const uint4* row) {
  uint4 m;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
               : "r"(shared_address(row))
               : "memory");
  return m;
}

DEVICE uint4 load_transposed_matrices(const uint4* row) {
  uint4 m;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
               : "r"(shared_address(row))
               : "memory");
  return m;
}

DEVICE void mma_16x8x8(float* sums, u32 a_top, u32 a_bottom, u32 b) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a_top), "r"(a_bottom), "r"(b));
}

// The rest needs sm_80.

#if ELEMENT == BF16
#define MMA_OPERANDS "bf16.bf16"
#else
#define MMA_OPERANDS "f16.f16"
#endif

DEVICE void mma_16x8x16(float* sums, uint4 a, u32 b_first, u32 b_second) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32." MMA_OPERANDS ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
      "{%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b_first), "r"(b_second));
}

DEVICE void copy_async(uint4* destination, const void* source, bool as_zeros) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;"
               ::"r"(shared_address(destination)), "l"(source), "r"(as_zeros ? 0 : 16)
               : "memory");
}

// Ends a group of copies, and waits for all groups but the last PENDING.
template <int PENDING>
DEVICE void wait_for_async_copies() {
  asm volatile("cp.async.commit_group; cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}
