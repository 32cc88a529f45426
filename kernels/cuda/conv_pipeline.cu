// Implicit-GEMM convolution on the sm80, sm75 and simt routes. A block computes one tile.
//
// A step has one stage for each column of taps. While a stage multiplies, the next stage's weights arrive in a second
// buffer. So does the next step's patch, whole in the first stage or a share in each. Several small blocks share a
// multiprocessor, so that one computes while another waits at its barrier or stores its results.
//
// The host defines ENTRY and BLOCKS_TOGETHER, and all that conv_buffers.cuh lists.
#include "conv_buffers.cuh"

constexpr int WEIGHT_SLOTS = STEP_WEIGHT_RUNS / TAPS;
static_assert(2 * (PATCH_SLOTS + WEIGHT_SLOTS) * SLOT_BYTES == SHARED_BYTES,
              "the host sizes shared memory differently");

// Where copies are held in registers, tiles are small and leave room for a whole patch and for its addresses.
constexpr bool HELD = Copies<1>::IN_REGISTERS;
constexpr int PATCH_SHARES = HELD ? 1 : TAPS;
constexpr int PATCH_COPIES = ceil_div(PATCH_PIXELS * BLOCK_RUNS, THREADS * PATCH_SHARES);
constexpr int WEIGHT_COPIES = ceil_div(WEIGHT_SLOTS, THREADS);
using StageCopies = Copies<PATCH_COPIES + WEIGHT_COPIES>;

// What follows from an opaque index is worked out at each use, and takes no registers from the sums.
DEVICE int thread_index() { return (HELD ? threadIdx.x : u32(opaque(threadIdx.x))) % THREADS; }

DEVICE int patch_buffer(int step) { return step % 2u * PATCH_SLOTS; }
DEVICE int weight_buffer(int stage) { return 2 * PATCH_SLOTS + stage % 2u * WEIGHT_SLOTS; }

// `source` is this thread's first run.
DEVICE void start_weights(StageCopies& copies, int buffer, const StoredRun* source) {
#pragma unroll
  for (int i = 0; i < WEIGHT_COPIES; i++)
    if ((i + 1) * THREADS <= WEIGHT_SLOTS || i * THREADS + threadIdx.x < WEIGHT_SLOTS)
      copies.start(PATCH_COPIES + i, buffer + thread_index() + i * THREADS, source + i * THREADS, false);
}

// One share of a patch. This is where padding happens.
DEVICE void start_patch(StageCopies& copies, int buffer, int share, const Params& p, const Tile& tile,
                        const Step& step) {
  const Geometry& g = p.problem.geometry;
  const u32 thread = thread_index(), frame = step.source_frame(g, tile), pixel_runs = g.groups * g.in_runs;
  const int run_in_block = thread % BLOCK_RUNS, run = step.k_block * BLOCK_RUNS + run_in_block;
  const bool all_zeros = run >= g.in_runs || tile.reads_zeros(g, step.time_tap);
  const u64 first_pixel = u64(g.listed ? 0 : frame) * u32(g.y.input * g.x.input);
  const u32 first_run = tile.group * g.in_runs + min(run, g.in_runs - 1);
  const StoredRun* source = p.input[g.listed ? frame : 0] + opaque(first_pixel * pixel_runs + first_run);
  const int stride_x = TAPS == 1 ? g.x.stride : 1, stride_y = TAPS == 1 ? g.y.stride : 1;
  const int left = step.left(g, tile), top = step.top(g, tile);
  const auto start_each = [&](PaddingMode mode) {
#pragma unroll
    for (int i = 0; i < PATCH_COPIES; i++) {
      const u32 pixel = ((share * PATCH_COPIES + i) * THREADS + thread) / BLOCK_RUNS;
      const int x = left + pixel % PATCH_WIDTH * stride_x, y = top + pixel / PATCH_WIDTH * stride_y;
      const bool is_zero = all_zeros || g.x.is_zero(x, mode) || g.y.is_zero(y, mode);
      const u32 index = mode != ZEROS ? g.y.source(y, mode) * g.x.input + g.x.source(x, mode)
                        : is_zero     ? 0
                                      : y * g.x.input + x;
      if (pixel < PATCH_PIXELS)
        copies.start(i, buffer + run_in_block * PATCH_RUN_STRIDE + pixel, source + u64(index) * pixel_runs, is_zero);
    }
  };
  // Where this is worked out at each stage, the usual padding takes half the instructions in a loop of its own.
  !HELD && g.padding_mode == ZEROS ? start_each(ZEROS) : start_each(g.padding_mode);
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_TOGETHER) ENTRY(const Params p) {
  const Geometry& g = p.problem.geometry;
  const Tile tile(g, blockIdx.x);
  const StoredRun* weights = tile.weights(p.problem) + threadIdx.x;
  const int steps = tile.steps(g);
  Step next(tile);

#pragma unroll 1
  for (int share = 0; share < PATCH_SHARES; share++) {
    StageCopies copies;
    start_patch(copies, patch_buffer(0), share, p, tile, next);
    if (share == 0) start_weights(copies, weight_buffer(0), weights);
    copies.finish();
  }
  Sums fragment;
  fragment.start(p.problem, tile);

#pragma unroll 1
  for (int step = 0; step < steps; step++) {
    next.advance(g);
#pragma unroll 1
    for (int tap_x = 0; tap_x < TAPS; tap_x++) {
      const int stage = step * TAPS + tap_x;
      StageCopies copies;
      // Were this wait behind the products, the compiler would move it in front of the last fifth of them.
      if (!HELD) copies.finish();
      __syncthreads();
      const bool is_last = stage + 1 == steps * TAPS;
      if (!is_last) weights += WEIGHT_SLOTS;
      // Copying the last weights twice costs less than asking at every stage whether any are held.
      if (HELD || !is_last) start_weights(copies, weight_buffer(stage + 1), weights);
      if (step + 1 < steps && tap_x < PATCH_SHARES) start_patch(copies, patch_buffer(step + 1), tap_x, p, tile, next);
      const int first_pixel = patch_buffer(step) + RowPixels::first_y() * PATCH_WIDTH + tap_x;
      multiply<Shape>(fragment.sums, first_pixel, weight_buffer(stage));
      if (HELD) copies.finish();
    }
  }
  // Working the tile out again is cheaper than holding it in registers all along.
  fragment.store(p.problem, Tile(g, opaque(blockIdx.x)));
}
