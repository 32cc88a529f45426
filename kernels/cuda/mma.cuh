// The tensor cores' products, which are issued nowhere else. Sums are four floats, or two words of two halves.
#pragma once

#include "basics.cuh"

DEVICE void mma_16x8x8(float* sums, u32 a_top, u32 a_bottom, u32 b) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a_top), "r"(a_bottom), "r"(b));
}

DEVICE void mma_16x8x8(u32* sums, u32 a_top, u32 a_bottom, u32 b) {
  asm("mma.sync.aligned.m16n8k8.row.col.f16.f16.f16.f16 {%0, %1}, {%2, %3}, {%4}, {%0, %1};"
      : "+r"(sums[0]), "+r"(sums[1])
      : "r"(a_top), "r"(a_bottom), "r"(b));
}

// The rest needs sm_80.

#if OPERANDS == BF16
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

DEVICE void mma_16x8x16(u32* sums, uint4 a, u32 b_first, u32 b_second) {
  asm("mma.sync.aligned.m16n8k16.row.col.f16.f16.f16.f16 {%0, %1}, {%2, %3, %4, %5}, {%6, %7}, {%0, %1};"
      : "+r"(sums[0]), "+r"(sums[1])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b_first), "r"(b_second));
}
