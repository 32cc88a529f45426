// The second half of box_upsampling.py: sums of 2x2 terms, the shortcut, the channel norm and SiLU, in one pass.
// A warp makes the square of one small pixel. The host defines THREADS and PARAMS_BYTES.
#include "enlarge.cuh"
#include "numerics.cuh"

struct Params {
  SmallFrame shortcut;      // its pixels are null where there is none
  const StoredRun* terms;   // two rows and two columns more than the output
  StoredRun *raw, *normed;  // may be the same
  const float *gain, *shift;
  u32 runs;                 // per pixel, padding included
  u32 height, width;        // in small pixels
  int silu, as_fp16;
  float epsilon;
};
static_assert(sizeof(Params) == PARAMS_BYTES, "the host lays out Params differently");

constexpr int LANES = 32, SQUARE = 4;

// Diagonals are added first, so that equal terms give equal bits at each of a square's four places.
DEVICE Run box_sum(const StoredRun (&terms)[3][3], int y, int x, const StoredRun& shortcut) {
  const Run a = unpack(terms[y][x]), b = unpack(terms[y + 1][x + 1]);
  const Run c = unpack(terms[y][x + 1]), d = unpack(terms[y + 1][x]);
  Run sum = unpack(shortcut);
#pragma unroll
  for (int i = 0; i < RUN; i++) sum.value[i] += (a.value[i] + b.value[i]) + (c.value[i] + d.value[i]);
  return sum;
}

extern "C" __global__ void __launch_bounds__(THREADS) box_sums(const Params p) {
  const u32 square = (blockIdx.x * THREADS + threadIdx.x) / LANES, y = square / p.width, x = square % p.width;
  if (y >= p.height) return;
  const i64 row = 2ll * p.width * p.runs, row_of_terms = row + 2 * p.runs;
  const StoredRun* corner = p.terms + 2 * y * row_of_terms + 2 * x * p.runs;
  const auto place = [&](int pixel) { return (2 * y + pixel / 2) * row + (2 * x + pixel % 2) * p.runs; };

  float squares[SQUARE] = {};
  for (u32 run = threadIdx.x % LANES; run < p.runs; run += LANES) {
    StoredRun terms[3][3], shortcut[2] = {};
#pragma unroll
    for (int i = 0; i < 9; i++) terms[i / 3][i % 3] = load_run(corner + i / 3 * row_of_terms + i % 3 * p.runs + run);
    if (p.shortcut.pixels) p.shortcut.spread(y, x, run, shortcut);
#pragma unroll
    for (int pixel = 0; pixel < SQUARE; pixel++) {
      const StoredRun sum = pack(box_sum(terms, pixel / 2, pixel % 2, shortcut[pixel / 2]));
      squares[pixel] = sum_of_squares(unpack(sum), squares[pixel]);
      store_run(p.raw + place(pixel) + run, sum);
    }
  }

  float inverses[SQUARE];
#pragma unroll
  for (int pixel = 0; pixel < SQUARE; pixel++) inverses[pixel] = inverse_length<LANES>(squares[pixel], p.epsilon);
  // A lane reads back what it has just stored, which is still in the cache.
  for (u32 run = threadIdx.x % LANES; run < p.runs; run += LANES) {
    StoredRun sums[SQUARE];
#pragma unroll
    for (int pixel = 0; pixel < SQUARE; pixel++) sums[pixel] = load_run(p.raw + place(pixel) + run);
    const Run gain = load_constants(p.gain + run * RUN), shift = load_constants(p.shift + run * RUN);
#pragma unroll
    for (int pixel = 0; pixel < SQUARE; pixel++) {
      const Run normed = normalise(unpack(sums[pixel]), inverses[pixel], gain, shift, p.silu);
      store_run(p.normed + place(pixel) + run, pack(normed, p.as_fp16));
    }
  }
}
