// Self-attention on Hopper, for a head whose sums fit the registers of one warpgroup.
//
// A block keeps its queries in shared memory, while the copy engine brings in keys and values by turns, KEYS at a time.
// Each of two consumers takes 64 queries. Their scores never leave its registers, and while it turns them into
// weights, the other has the tensor cores.
//
// The host defines CHANNELS, QUERIES, KEYS, RING_STAGES, MAX_FRAMES, SHARED_BYTES and PARAMS_BYTES.
#include "hopper.cuh"
#include "numerics.cuh"
#include "softmax.cuh"
#include "wgmma.cuh"
#include "wgmma_from_registers.cuh"

struct Params {
  TensorMap queries[MAX_FRAMES], keys[MAX_FRAMES], values[MAX_FRAMES];  // each over (channel in a line, pixel, line)
  u32* output[MAX_FRAMES];                                              // dense; it may be where the queries are
  int query_count, key_count;
  float scale;
};
static_assert(sizeof(Params) == PARAMS_BYTES, "the host lays out Params differently");

constexpr int MMA_ROWS = 64, MMA_K = 16, CONSUMERS = QUERIES / MMA_ROWS;
static_assert(CONSUMERS == 2, "the register split below is for two consumers");
// A buffer is [line][pixel][channel in the line]. One wgmma sums half of the values' channels.
constexpr int LINE = 64, LINE_BYTES = LINE * sizeof(Element), EIGHT_LINES = 8 * LINE_BYTES, LINES = CHANNELS / LINE;
constexpr int HALF_SUMS = CHANNELS / 4, SCORES = KEYS / 2;

using Queries = Ring<1, QUERIES * LINES * LINE_BYTES>;
using Buffers = Ring<RING_STAGES, KEYS * LINES * LINE_BYTES>;
static_assert(BUFFER_ALIGNMENT + Queries::BUFFER_BYTES + Queries::BARRIER_BYTES + Buffers::BUFFER_BYTES +
                      Buffers::BARRIER_BYTES <= SHARED_BYTES,
              "the buffers do not fit in the shared memory that the host asks for");

DEVICE void produce(const Params& p, const Queries& queries, Buffers& ring) {
  queries.claim(Queries::BUFFER_BYTES);
  copy_box(queries.buffer(), p.queries[blockIdx.y], 0, blockIdx.x * QUERIES, 0, 0, 0, queries.filled());
#pragma unroll 1
  for (int turn = 0; turn / 2 * KEYS < p.key_count; turn++, ring.advance()) {
    ring.claim(Buffers::BUFFER_BYTES / RING_STAGES);
    copy_box(ring.buffer(), (turn % 2 ? p.values : p.keys)[blockIdx.y], 0, turn / 2 * KEYS, 0, 0, 0, ring.filled());
  }
}

// A thread has two queries, 8 apart. Of every four scores or sums, the first two belong to the first query.
struct Consumer {
  float sums[2][HALF_SUMS] = {}, peaks[2] = {minus_infinity(), minus_infinity()}, totals[2] = {};

  DEVICE static int row_of(int index) { return index / 2 % 2; }

  DEVICE static void finish_products(Buffers& ring) {
    wgmma_commit();
    wgmma_wait<0>();
    ring.advance();
    ring.release_previous();
  }

  DEVICE static void score(const Operand& queries, Buffers& ring, float (&scores)[SCORES]) {
    ring.wait_until_filled();
    const Operand keys = Operand::at(ring.buffer(), EIGHT_LINES, SWIZZLE_128B);
    pin_registers(scores);
    wgmma_begin();
#pragma unroll
    for (int line = 0; line < LINES; line++)
#pragma unroll
      for (int k = 0; k < LINE_BYTES; k += MMA_K * sizeof(Element))
        wgmma(scores, queries.shifted_by(line * QUERIES * LINE_BYTES + k),
              keys.shifted_by(line * KEYS * LINE_BYTES + k));
    finish_products(ring);
    pin_registers(scores);
  }

  // Weights are relative to the highest score so far. What was summed before fades to match.
  DEVICE void weigh(float (&scores)[SCORES], int keys_left, float scale, u32 (&weights)[SCORES / 2]) {
    float highest[2] = {peaks[0], peaks[1]};
#pragma unroll
    for (int i = 0; i < SCORES; i++) {
      if (i / 4 * 8 + i % 2 >= keys_left) scores[i] = minus_infinity();
      highest[row_of(i)] = larger(highest[row_of(i)], scores[i]);
    }
#pragma unroll
    for (int row = 0; row < 2; row++) highest[row] = over_four_lanes<larger>(highest[row]);
    // After the first rounds that is rare. It changes no bit of a query whose peak stays.
    if (__any_sync(~0u, highest[0] > peaks[0] || highest[1] > peaks[1])) {
      float fading[2];
#pragma unroll
      for (int row = 0; row < 2; row++) {
        fading[row] = __expf((peaks[row] - highest[row]) * scale);
        peaks[row] = highest[row], totals[row] *= fading[row];
      }
#pragma unroll
      for (int i = 0; i < 2 * HALF_SUMS; i++) sums[i / HALF_SUMS][i % HALF_SUMS] *= fading[row_of(i)];
    }
#pragma unroll
    for (int i = 0; i < SCORES; i += 2) {
      const float peak = peaks[row_of(i)];
      const float first = __expf((scores[i] - peak) * scale), second = __expf((scores[i + 1] - peak) * scale);
      totals[row_of(i)] += first + second;
      weights[i / 2] = pack_pair(first, second);
    }
  }

  DEVICE void sum_values(const u32 (&weights)[SCORES / 2], Buffers& ring) {
    ring.wait_until_filled();
    const Operand values = Operand::at(ring.buffer(), EIGHT_LINES, SWIZZLE_128B, KEYS * LINE_BYTES);
    pin_registers(sums[0]), pin_registers(sums[1]);
    wgmma_begin();
#pragma unroll
    for (int key = 0; key < KEYS; key += MMA_K)
#pragma unroll
      for (int half = 0; half < 2; half++)
        wgmma(sums[half], weights + key / 4, values.shifted_by((half * LINES / 2 * KEYS + key) * LINE_BYTES));
    finish_products(ring);
    pin_registers(sums[0]), pin_registers(sums[1]);
  }

  DEVICE void store(const Params& p) const {
#pragma unroll
    for (int row = 0; row < 2; row++) {
      const float inverse = __fdividef(1, over_four_lanes<added>(totals[row]));
      const int query = blockIdx.x * QUERIES + threadIdx.x / 32 * 16 + row * 8 + threadIdx.x % 32 / 4;
      u32* pairs = p.output[blockIdx.y] + i64(query) * (CHANNELS / 2) + threadIdx.x % 4;
#pragma unroll
      for (int i = 0; i < 2 * HALF_SUMS; i += 4) {
        const float* pair = sums[i / HALF_SUMS] + i % HALF_SUMS + 2 * row;
        if (query < p.query_count) pairs[i] = pack_pair(pair[0] * inverse, pair[1] * inverse);
      }
    }
  }
};

DEVICE void consume(const Params& p, const Queries& queries, Buffers& ring) {
  const u32 first_query = queries.buffer() + warpgroup_index() * MMA_ROWS * LINE_BYTES;
  Consumer consumer;
  queries.wait_until_filled();
  // A path around the loop would make the compiler copy the sums.
  __builtin_assume(p.key_count > 0);
#pragma unroll 1
  for (int keys_left = p.key_count; keys_left > 0; keys_left -= KEYS) {
    float scores[SCORES] = {};
    u32 weights[SCORES / 2];
    consumer.score(Operand::at(first_query, EIGHT_LINES, SWIZZLE_128B), ring, scores);
    consumer.weigh(scores, keys_left - threadIdx.x % 4 * 2, p.scale, weights);
    consumer.sum_values(weights, ring);
  }
  consumer.store(p);
}

extern "C" __global__ void __launch_bounds__((CONSUMERS + 1) * WARPGROUP, 1)
attention_sm90(const __grid_constant__ Params p) {
  const u32 buffers = aligned_shared_memory(), barriers = buffers + Queries::BUFFER_BYTES + Buffers::BUFFER_BYTES;
  const Queries queries{buffers, barriers};
  Buffers ring{buffers + Queries::BUFFER_BYTES, barriers + Queries::BARRIER_BYTES};
  if (threadIdx.x == 0) {
    queries.init(1);
    ring.init(CONSUMERS * WARPGROUP / 32);
    publish_to_async_units();
  }
  __syncthreads();

  if (warpgroup_index() == CONSUMERS) {
    shrink_registers_to<24>();
    if (threadIdx.x == CONSUMERS * WARPGROUP) produce(p, queries, ring);
  } else {
    grow_registers_to<240>();
    consume(p, queries, ring);
  }
}
