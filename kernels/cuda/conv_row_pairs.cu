// The 3x3 convolution of row_pairs.cuh on the sm80 and sm75 routes. A block computes one tile, and a warp two rows.
//
// While a step multiplies, later patches and weights arrive. They do so a share at a time, since a burst of copies
// holds up the loads that the tensor cores wait for.
// Sums in fp16 are added to the fp32 ones after every CHAIN_STEPS steps, since their error grows with the chain.
//
// The host defines ENTRY, CHAIN_STEPS and MAX_TIME_TAPS, and all that conv_buffers.cuh and row_pairs.cuh list.
#include "conv_buffers.cuh"
#include "row_pairs.cuh"

constexpr u32 PATCH_RUNS = PATCH_PIXELS * BLOCK_RUNS, PADDED_WITH_ZERO = ~0u;
constexpr bool HELD = Copies<1>::IN_REGISTERS;
constexpr int WEIGHT_SHARES = HELD ? 2 : 3, SHARE_RUNS = STEP_WEIGHT_RUNS / WEIGHT_SHARES;
constexpr int PATCH_COPIES = ceil_div(PATCH_RUNS, THREADS), WEIGHT_COPIES = ceil_div(SHARE_RUNS, THREADS);
using StepCopies = Copies<PATCH_COPIES + WEIGHT_COPIES>;
constexpr u32 BUFFERS = HELD ? 1 : 2, BUFFER_SLOTS = PATCH_SLOTS + STEP_WEIGHT_RUNS;

// A buffer holds a patch, and then weights.
DEVICE int buffer_of(u32 step) { return step % BUFFERS * BUFFER_SLOTS; }

// Sums and products leave few registers for addresses, so a tile works them out once and keeps them after the buffers.
struct Sources {
  const StoredRun* weights;
  const StoredRun* frames[MAX_TIME_TAPS];
  u32 tile, steps;
  u32 runs;                 // of a pixel, or 0 if the tile reads nothing but padding
  u32 offsets[PATCH_RUNS];  // of the first step's runs, within a frame
};
static_assert(BUFFERS * BUFFER_SLOTS * SLOT_BYTES + sizeof(Sources) == SHARED_BYTES,
              "the host sizes shared memory differently");

DEVICE Sources& sources() { return *reinterpret_cast<Sources*>(shared + BUFFERS * BUFFER_SLOTS); }

// This is where padding happens.
DEVICE void locate_sources(const Params& p, const Tile& tile) {
  const Geometry& g = p.problem.geometry;
  const PaddingMode mode = g.padding_mode;
  const u32 pixel_runs = g.groups * g.in_runs;
  Step step(tile);
#pragma unroll
  for (u32 first = 0; first < PATCH_RUNS; first += THREADS) {
    const u32 index = first + threadIdx.x, pixel = index / BLOCK_RUNS;
    const int x = step.left(g, tile) + pixel % PATCH_WIDTH, y = step.top(g, tile) + pixel / PATCH_WIDTH;
    const u32 offset = (g.y.source(y, mode) * g.x.input + g.x.source(x, mode)) * pixel_runs + index % BLOCK_RUNS;
    const bool is_zero = g.x.is_zero(x, mode) || g.y.is_zero(y, mode);
    if (index < PATCH_RUNS) sources().offsets[index] = is_zero ? PADDED_WITH_ZERO : offset;
  }
  if (threadIdx.x < tile.time_taps) {
    step.time_tap += threadIdx.x;
    const u32 frame = step.source_frame(g, tile);
    const u64 first_pixel = u64(g.listed ? 0 : frame) * u32(g.y.input * g.x.input);
    sources().frames[threadIdx.x] = p.input[g.listed ? frame : 0] + first_pixel * pixel_runs + tile.group * g.in_runs;
  }
  if (threadIdx.x == 0) {
    sources().weights = tile.weights(p.problem);
    sources().tile = blockIdx.x;
    sources().steps = tile.steps(g);
    sources().runs = tile.reads_zeros(g, tile.first_time_tap) ? 0 : g.in_runs;
  }
  __syncthreads();
}

DEVICE void start_weights(StepCopies& copies, u32 step, int share, bool wanted) {
  const StoredRun* source = sources().weights + (step * STEP_WEIGHT_RUNS + threadIdx.x) + share * SHARE_RUNS;
  const int first_slot = buffer_of(step) + PATCH_SLOTS + share * SHARE_RUNS + threadIdx.x;
#pragma unroll
  for (int i = 0; i < WEIGHT_COPIES; i++) {
    const bool is_inside = (i + 1) * THREADS <= SHARE_RUNS || i * THREADS + threadIdx.x < SHARE_RUNS;
    copies.start_if(wanted && is_inside, PATCH_COPIES + i, first_slot + i * THREADS, source + i * THREADS, false);
  }
}

DEVICE void start_patch(StepCopies& copies, const Geometry& g, u32 step, bool wanted) {
  u32 time_tap = 0;
#pragma unroll
  for (u32 later = 1; later < MAX_TIME_TAPS; later++) time_tap += step >= later * g.k_blocks;
  const u32 first_run = (step - time_tap * g.k_blocks) * BLOCK_RUNS, run = threadIdx.x % BLOCK_RUNS;
  const StoredRun* frame = sources().frames[time_tap] + first_run;
  const bool all_zeros = first_run + run >= sources().runs;
  const int first_slot = buffer_of(step) + run * PATCH_RUN_STRIDE + threadIdx.x / BLOCK_RUNS;
#pragma unroll
  for (int i = 0; i < PATCH_COPIES; i++) {
    const bool is_inside = (i + 1) * THREADS <= PATCH_RUNS || i * THREADS + threadIdx.x < PATCH_RUNS;
    const u32 offset = is_inside ? sources().offsets[i * THREADS + threadIdx.x] : 0;
    const bool is_zero = all_zeros || offset == PADDED_WITH_ZERO;
    const int slot = first_slot + i * THREADS / BLOCK_RUNS;
    copies.start_if(wanted && is_inside, i, slot, frame + (is_zero ? 0 : offset), is_zero);
  }
}

// Chains that end in every step take few registers if they go 16 columns at a time.
using StepChains = Chains<CHAIN_STEPS == 1 ? 16 : TILE_CHANNELS>;
static_assert(!HELD || CHAIN_STEPS == 1, "Turing's one buffer is refilled as the columns are done with");

// The moments at which copies start are the fastest of those with which no register spills.
DEVICE void run_step(Sums& fragment, StepChains& chains, const Geometry& g, u32 step) {
  StepCopies copies, later_copies;
  if (!HELD) copies.finish();
  __syncthreads();
  const bool has_next = step + 1 < sources().steps;
  const auto fill_other_buffer = [&](int moment) {
    if (moment == 3) start_patch(copies, g, step + 1, has_next);
#pragma unroll
    for (int share = 0; share < WEIGHT_SHARES; share++)
      if (moment == 5 + 2 * share) start_weights(copies, step + 1, share, has_next);
  };
  // Turing has room for one buffer. Each half of its columns is filled while the other multiplies.
  const auto fill_other_half = [&](int moment) {
    if (moment == 0) start_weights(copies, step, 1, true);
    if (moment == MOMENTS / 2) copies.finish(), __syncthreads();
    if (moment == MOMENTS / 2 + 1) start_patch(later_copies, g, step + 1, has_next);
    if (moment == MOMENTS / 2 + 2) start_weights(later_copies, step + 1, 0, has_next);
  };
  const auto meanwhile = [&](int moment) { HELD ? fill_other_half(moment) : fill_other_buffer(moment); };
  const int first_pixel = buffer_of(step) + RowPixels::first_y() * PATCH_WIDTH;
  multiply_pair<Shape>(fragment.sums, chains, first_pixel, buffer_of(step) + PATCH_SLOTS, meanwhile);
  if (HELD) later_copies.finish();
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) ENTRY(const Params p) {
  const Geometry& g = p.problem.geometry;
  const Tile tile(g, blockIdx.x);
  locate_sources(p, tile);
  StepCopies copies;
  start_patch(copies, g, 0, true);
#pragma unroll
  for (int share = 0; share < (HELD ? 1 : WEIGHT_SHARES); share++) start_weights(copies, 0, share, true);
  if (HELD) copies.finish();
  Sums fragment;
  fragment.start(p.problem, tile);

#pragma unroll 1
  for (u32 step = 0; step < sources().steps;) {
    StepChains chains;
#pragma unroll 1
    do run_step(fragment, chains, g, step++);
    while (step % CHAIN_STEPS && step < sources().steps);
    if (CHAIN_STEPS > 1) chains.add_to(fragment.sums[0], fragment.sums[1]);
  }
  // Working the tile out again is cheaper than holding it in registers all along.
  fragment.store(p.problem, Tile(g, sources().tile));
}
