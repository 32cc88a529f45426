// Products from registers alone, which show the tensor cores' own rate. The host defines HALF_SUMS and CHAINS.
#include "slots.cuh"

struct Params {
  u32* words;  // four for each thread
  u32 rounds;
};

#if HALF_SUMS
using Sum = u32;
#else
using Sum = float;
#endif

extern "C" __global__ void tensor_rate(const Params p) {
  u32* own = p.words + 4 * (blockIdx.x * blockDim.x + threadIdx.x);
  const uint4 a = *reinterpret_cast<uint4*>(own);
  Sum sums[CHAINS][4];
#pragma unroll
  for (int i = 0; i < 4 * CHAINS; i++) sums[i / 4][i % 4] = i;
#pragma unroll 4
  for (u32 round = 0; round < p.rounds; round++)
#pragma unroll
    for (int i = 0; i < CHAINS; i++) mma(sums[i], a, a.x, a.y);
  Sum total = 0;
#pragma unroll
  for (int i = 0; i < 4 * CHAINS; i++) total += sums[i / 4][i % 4];
  // Without a use, the compiler would drop the products.
  if (p.rounds == 0) *own = total;
}
