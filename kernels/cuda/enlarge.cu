// Doubles a frame's sides by spreading its channels; see enlarge.py. A thread writes one run of one square.
// The host defines THREADS and PARAMS_BYTES.
#include "basics.cuh"

struct Params {
  const StoredRun* small;
  StoredRun* large;
  i64 row_stride;        // of `small`, in runs
  u32 small_runs, runs;  // per pixel, padding included
  u32 height, width;     // of the part of `small` that is read
  int halves;            // 1 if `large` has half the channels, 0 if it has as many
};
static_assert(sizeof(Params) == PARAMS_BYTES, "the host lays out Params differently");

extern "C" __global__ void __launch_bounds__(THREADS) enlarge(const Params p) {
  const u32 index = blockIdx.x * THREADS + threadIdx.x, x = index / p.runs, run = index % p.runs;
  if (x >= p.width) return;
  for (u32 y = blockIdx.y; y < p.height; y += gridDim.y) {
    const StoredRun* pixel = p.small + y * p.row_stride + x * p.small_runs;
    StoredRun rows[2];
    if (p.halves) {
      const StoredRun first = load_run(pixel + 2 * run);
      const StoredRun second = 2 * run + 1 < p.small_runs ? load_run(pixel + 2 * run + 1) : StoredRun{};
#pragma unroll
      for (int i = 0; i < 2 * RUN; i++) rows[i % 2].element[i / 2] = (i < RUN ? first : second).element[i % RUN];
    } else {
      rows[0] = rows[1] = load_run(pixel + run);
    }
#pragma unroll
    for (int i = 0; i < 4; i++)
      store_run(p.large + ((2ll * y + i / 2) * 2 * p.width + 2 * x + i % 2) * p.runs + run, rows[i / 2]);
  }
}
