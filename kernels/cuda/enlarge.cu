// Doubles a frame's sides by spreading its channels; see enlarge.py. A thread writes one run of one square.
// The host defines THREADS and PARAMS_BYTES.
#include "enlarge.cuh"

struct Params {
  SmallFrame small;
  StoredRun* large;
  u32 runs;           // per pixel, padding included
  u32 height, width;  // of the part of `small` that is read
};
static_assert(sizeof(Params) == PARAMS_BYTES, "the host lays out Params differently");

extern "C" __global__ void __launch_bounds__(THREADS) enlarge(const Params p) {
  const u32 index = blockIdx.x * THREADS + threadIdx.x, x = index / p.runs, run = index % p.runs;
  if (x >= p.width) return;
  for (u32 y = blockIdx.y; y < p.height; y += gridDim.y) {
    StoredRun rows[2];
    p.small.spread(y, x, run, rows);
#pragma unroll
    for (int i = 0; i < 4; i++)
      store_run(p.large + ((2ll * y + i / 2) * 2 * p.width + 2 * x + i % 2) * p.runs + run, rows[i / 2]);
  }
}
