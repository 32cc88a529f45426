// Turing's and Ampere's instructions that move operands.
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

// The rest needs sm_80.

DEVICE void copy_async(uint4* destination, const void* source, bool as_zeros) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;"
               ::"r"(shared_address(destination)), "l"(source), "r"(as_zeros ? 0 : 16)
               : "memory");
}

// With a predicate and no branch, so that the compiler can mix it with products.
DEVICE void copy_async_if(bool wanted, uint4* destination, const void* source, bool as_zeros) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %3, 0; @p cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2; }"
               ::"r"(shared_address(destination)), "l"(source), "r"(as_zeros ? 0 : 16), "r"(u32(wanted))
               : "memory");
}

// Ends a group of copies, and waits for all groups but the last PENDING.
template <int PENDING>
DEVICE void wait_for_async_copies() {
  asm volatile("cp.async.commit_group; cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}
