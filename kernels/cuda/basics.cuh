// Names that every kernel uses. The host defines ELEMENT as FP16, BF16 or FP32.
#pragma once

#define DEVICE __device__ __forceinline__

#define FP16 0
#define BF16 1
#define FP32 2

// A convolution in bf16 may multiply fp16 operands.
#ifndef OPERANDS
#define OPERANDS ELEMENT
#endif

using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

#if ELEMENT == FP32
using Element = float;
#else
using Element = unsigned short;
#endif

// Channels move eight at a time, which is one 16-byte access, or two in fp32.
constexpr int RUN = 8;

struct Run {
  float value[RUN];
};

union StoredRun {
  uint4 bits[sizeof(Element) / 2];
  Element element[RUN];
};

// Copying the union as a whole may be done element by element.
DEVICE StoredRun load_run(const StoredRun* source) {
  StoredRun run;
#pragma unroll
  for (int i = 0; i < sizeof(Element) / 2; i++) run.bits[i] = source->bits[i];
  return run;
}

DEVICE void store_run(StoredRun* destination, const StoredRun& run) {
#pragma unroll
  for (int i = 0; i < sizeof(Element) / 2; i++) destination->bits[i] = run.bits[i];
}

__host__ __device__ constexpr int ceil_div(int value, int divisor) { return (value + divisor - 1) / divisor; }
