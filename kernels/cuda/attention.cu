// Self-attention with one wide head, on Ampere's instructions. No score ever leaves the multiprocessor.
//
// A block takes QUERIES queries through all the keys, a round of KEYS at a time. In a round each warp first scores its
// own keys, and leaves their weights in shared memory. Then it sums its own share of the values' channels, since a wide
// head's sums fill the registers of all eight warps. Queries, keys and values all stream through one ring of buffers.
//
// The host defines CHANNELS, ROW_TILES (of 16 queries), DEPTH (channels in a step of scoring), STAGES, MAX_FRAMES,
// SHARED_BYTES and PARAMS_BYTES.
#include "mma.cuh"
#include "numerics.cuh"
#include "softmax.cuh"
#include "warp_ptx.cuh"

struct Params {
  const StoredRun *queries[MAX_FRAMES], *keys[MAX_FRAMES], *values[MAX_FRAMES];
  u32* output[MAX_FRAMES];  // dense; it may be where the queries are
  u32 stride;               // from one pixel's query, key or value to the next, in runs
  int query_count, key_count;
  float scale;
};
static_assert(sizeof(Params) == PARAMS_BYTES, "the host lays out Params differently");

constexpr int WARPS = 8, THREADS = 32 * WARPS, QUERIES = 16 * ROW_TILES, ROWS = 2 * ROW_TILES;
constexpr int WARP_KEYS = 32, KEYS = WARPS * WARP_KEYS, RUNS = CHANNELS / RUN, WARP_RUNS = RUNS / WARPS;
static_assert(RUNS % (2 * WARPS) == 0, "the warps take the channels in turns, 16 at a time");

// A step of scoring has [query, then key][run], and a step of summing [key][run].
constexpr int STEP_RUNS = DEPTH / RUN, SCORING_STEPS = CHANNELS / DEPTH, SCORING_SLOTS = (QUERIES + KEYS) * STEP_RUNS;
constexpr int STEP_KEYS = DEPTH / 2, SUMMING_STEPS = KEYS / STEP_KEYS, SUMMING_SLOTS = STEP_KEYS * RUNS;
constexpr int STAGE_SLOTS = SCORING_SLOTS > SUMMING_SLOTS ? SCORING_SLOTS : SUMMING_SLOTS;

// Runs trade places within each 128 bytes, against bank conflicts. Gaps would do that too, but halve the copies' speed.
DEVICE int scoring_slot(int line, int run) { return line * STEP_RUNS + (run ^ line * STEP_RUNS / 8 % STEP_RUNS); }
DEVICE int summing_slot(int key, int run) { return key * RUNS + (run ^ key % 8); }

struct Memory {
  uint4 ring[STAGES][STAGE_SLOTS];
  uint4 weights[KEYS / RUN][QUERIES];
  float peaks[QUERIES][WARPS], totals[QUERIES][WARPS];  // of each warp's keys: this round's, and all so far
};
static_assert(sizeof(Memory) == SHARED_BYTES, "the host lays out shared memory differently");

extern __shared__ uint4 shared[];
DEVICE Memory& memory() { return *reinterpret_cast<Memory*>(shared); }

DEVICE int warp() { return threadIdx.x / 32; }
DEVICE int lane() { return threadIdx.x % 32; }
// Four neighbouring lanes share ROWS queries.
DEVICE int query_of(int row) { return row * 8 + lane() / 4; }

template <float COMBINE(float, float)>
DEVICE float over_warps(const float (&values)[WARPS]) {
  return over_four_lanes<COMBINE>(COMBINE(values[lane() % 4 * 2], values[lane() % 4 * 2 + 1]));
}

// Copies run STAGES - 1 steps ahead. Past the last query or key they repeat it, and its weight is then zero.
struct Ring {
  const Params& p;
  int first_key = 0, step = 0, filling = 0;

  DEVICE explicit Ring(const Params& p) : p(p) {
    for (int ahead = 1; ahead < STAGES; ahead++) {
      if (ahead > 1) wait_for_async_copies<STAGES>();
      start_copies();
    }
  }

  template <int LINES>
  DEVICE void copy_lines(uint4* buffer, const StoredRun* lines, int first, int count) const {
    const int own = threadIdx.x / STEP_RUNS, run = threadIdx.x % STEP_RUNS;
#pragma unroll
    for (int start = 0; start < LINES; start += THREADS / STEP_RUNS) {
      const u32 offset = min(first + start + own, count - 1) * p.stride + step * STEP_RUNS + run;
      const bool exists = LINES % (THREADS / STEP_RUNS) == 0 || start + own < LINES;
      copy_async_if(exists, buffer + start * STEP_RUNS + scoring_slot(own, run), lines + offset, false);
    }
  }

  DEVICE void copy_values(uint4* buffer) const {
    const int own = threadIdx.x / 16, first = first_key + (step - SCORING_STEPS) * STEP_KEYS + own;
#pragma unroll
    for (int start = 0; start < STEP_KEYS; start += THREADS / 16) {
      const u32 offset = min(first + start, p.key_count - 1) * p.stride + threadIdx.x % 16;
      const StoredRun* source = p.values[blockIdx.y] + offset;
#pragma unroll
      for (int run = 0; run < RUNS; run += 16)
        copy_async(buffer + start * RUNS + run + summing_slot(own, threadIdx.x % 16), source + run, false);
    }
  }

  DEVICE void start_copies() {
    uint4* buffer = memory().ring[filling];
    if (step >= SCORING_STEPS) {
      copy_values(buffer);
    } else if (first_key < p.key_count) {
      copy_lines<QUERIES>(buffer, p.queries[blockIdx.y], blockIdx.x * QUERIES, p.query_count);
      copy_lines<KEYS>(buffer + QUERIES * STEP_RUNS, p.keys[blockIdx.y], first_key, p.key_count);
    }
    if (++filling == STAGES) filling = 0;
    if (++step == SCORING_STEPS + SUMMING_STEPS) step = 0, first_key += KEYS;
  }

  // Once the copies have moved on, the buffer that they will fill next is the oldest.
  DEVICE const uint4* next() {
    wait_for_async_copies<STAGES - 2>();
    __syncthreads();
    start_copies();
    return memory().ring[filling];
  }
};

using Scores = float[ROW_TILES][WARP_KEYS / 8][4];
using Sums = float[ROW_TILES][WARP_RUNS][4];

DEVICE void score(const uint4* buffer, Scores& scores) {
  const int key = QUERIES + warp() * WARP_KEYS + lane() / 16 * 8 + lane() % 8;
#pragma unroll
  for (int run = 0; run < STEP_RUNS; run += 2) {
    const uint4* queries = buffer + (scoring_slot(lane() % 16, lane() / 16) ^ run);
    const uint4* keys = buffer + (scoring_slot(key, lane() / 8 % 2) ^ run);
    const uint4 first = load_matrices(keys), second = load_matrices(keys + 16 * STEP_RUNS);
#pragma unroll
    for (int tile = 0; tile < ROW_TILES; tile++) {
      const uint4 a = load_matrices(queries + tile * 16 * STEP_RUNS);
      mma_16x8x16(scores[tile][0], a, first.x, first.y), mma_16x8x16(scores[tile][1], a, first.z, first.w);
      mma_16x8x16(scores[tile][2], a, second.x, second.y), mma_16x8x16(scores[tile][3], a, second.z, second.w);
    }
  }
}

// Turns a round's scores into weights, relative to the highest score so far. What was summed before fades to match.
DEVICE void weigh(const Params& p, int first_key, Scores& scores, float (&peaks)[ROWS], Sums& sums) {
  const int keys_left = p.key_count - first_key - warp() * WARP_KEYS - lane() % 4 * 2;
#pragma unroll
  for (int row = 0; row < ROWS; row++) {
    float peak = peaks[row];
#pragma unroll
    for (int i = 0; i < WARP_KEYS / 4; i++) {
      float& score = scores[row / 2][i / 2][row % 2 * 2 + i % 2];
      if (i / 2 * 8 + i % 2 >= keys_left) score = minus_infinity();
      peak = larger(peak, score);
    }
    peak = over_four_lanes<larger>(peak);
    if (lane() % 4 == 0) memory().peaks[query_of(row)][warp()] = peak;
  }
  __syncthreads();

#pragma unroll
  for (int row = 0; row < ROWS; row++) {
    const int query = query_of(row), half = row % 2 * 2;
    const float peak = over_warps<larger>(memory().peaks[query]), fading = __expf((peaks[row] - peak) * p.scale);
    peaks[row] = peak;
    float total = 0;
#pragma unroll
    for (int run = 0; run < WARP_KEYS / RUN; run++) {
      const float* pair = scores[row / 2][run] + half;
      const float first = __expf((pair[0] - peak) * p.scale), second = __expf((pair[1] - peak) * p.scale);
      total += first + second;
      uint4& weights = memory().weights[warp() * (WARP_KEYS / RUN) + run][query];
      reinterpret_cast<u32*>(&weights)[lane() % 4] = pack_pair(first, second);
    }
    total = over_four_lanes<added>(total);
    float& so_far = memory().totals[query][warp()];
    if (lane() % 4 == 0) so_far = first_key ? fmaf(so_far, fading, total) : total;
#pragma unroll
    for (int run = 0; run < WARP_RUNS; run++)
      sums[row / 2][run][half] *= fading, sums[row / 2][run][half + 1] *= fading;
  }
}

DEVICE void sum_values(const uint4* buffer, int step, Sums& sums) {
  const uint4* weights = &memory().weights[step * (STEP_KEYS / RUN) + lane() / 16][lane() % 16];
  const uint4* values = buffer + summing_slot(lane() % 16, 2 * warp() + lane() / 16);
#pragma unroll
  for (int key = 0; key < STEP_KEYS; key += 16) {
    uint4 a[ROW_TILES];
#pragma unroll
    for (int tile = 0; tile < ROW_TILES; tile++) a[tile] = load_matrices(weights + key / RUN * QUERIES + tile * 16);
#pragma unroll
    for (int run = 0; run < WARP_RUNS; run += 2) {
      const uint4 b = load_transposed_matrices(values + key * RUNS + run * WARPS);
#pragma unroll
      for (int tile = 0; tile < ROW_TILES; tile++)
        mma_16x8x16(sums[tile][run], a[tile], b.x, b.y), mma_16x8x16(sums[tile][run + 1], a[tile], b.z, b.w);
    }
  }
}

DEVICE void store(const Params& p, const Sums& sums) {
#pragma unroll
  for (int row = 0; row < ROWS; row++) {
    const float inverse = __fdividef(1, over_warps<added>(memory().totals[query_of(row)]));
    const int query = blockIdx.x * QUERIES + query_of(row), half = row % 2 * 2;
    u32* pairs = p.output[blockIdx.y] + (i64(query) * RUNS + 2 * warp()) * 4 + lane() % 4;
#pragma unroll
    for (int run = 0; run < WARP_RUNS; run++)
      if (query < p.query_count)
        pairs[(run / 2 * 2 * WARPS + run % 2) * 4] =
            pack_pair(sums[row / 2][run][half] * inverse, sums[row / 2][run][half + 1] * inverse);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) attention(const Params p) {
  Ring ring(p);
  Sums sums = {};
  float peaks[ROWS];
#pragma unroll
  for (int row = 0; row < ROWS; row++) peaks[row] = minus_infinity();

  for (int first_key = 0; first_key < p.key_count; first_key += KEYS) {
    Scores scores = {};
#pragma unroll 1
    for (int step = 0; step < SCORING_STEPS; step++) score(ring.next(), scores);
    weigh(p, first_key, scores, peaks, sums);
#pragma unroll 1
    for (int step = 0; step < SUMMING_STEPS; step++) sum_values(ring.next(), step, sums);
  }
  store(p, sums);
}
