// Implicit-GEMM convolution on Hopper.
//
// A block computes one tile after another. A producer thread has the copy engine bring in each step's patch, whose
// out-of-range fill is the zero padding. Two consumer warpgroups then take every spatial tap from that one patch by
// shifting their operand by whole pixels. A step's weights are [tap y][tap x][column][k], swizzled.
// For any other padding, the patch first goes to a warp that mends its border.
//
// The host defines PATCH_STAGES, WEIGHT_STAGES and SHARED_BYTES, and all that conv_problem.cuh lists.
#include "conv_epilogue.cuh"
#include "hopper.cuh"
#include "wgmma.cuh"

struct Params {
  TensorMap input[MAX_INPUTS];  // each over (channel, x, y, frame, group)
  Problem problem;
  int tiles;
};
static_assert(sizeof(Params) == PARAMS_BYTES, "the host lays out Params differently");

// One wgmma covers a square of 8x8 pixels, and a consumer owns one row of such squares.
constexpr int SQUARE = 8, SQUARES = TILE_WIDTH / SQUARE, CONSUMERS = TILE_HEIGHT / SQUARE;
constexpr int MMA_K = 16, ROW_BYTES = BLOCK_K * sizeof(Element);
static_assert(CONSUMERS == 2, "the register split below is for two consumers");
static_assert(ROW_BYTES == 64, "operands use the 64-byte swizzle");

constexpr int PATCH_PITCH = PATCH_WIDTH * ROW_BYTES, PATCH_BYTES = PATCH_HEIGHT * PATCH_PITCH;
constexpr int TAP_BYTES = TILE_CHANNELS * ROW_BYTES, TAP_ROW_BYTES = TAPS * TAP_BYTES;

using PatchRing = Ring<PATCH_STAGES, ceil_div(PATCH_BYTES, BUFFER_ALIGNMENT) * BUFFER_ALIGNMENT>;
using WeightRing = Ring<WEIGHT_STAGES, TAP_ROW_BYTES>;
static_assert(BUFFER_ALIGNMENT + PatchRing::BUFFER_BYTES + WeightRing::BUFFER_BYTES + 2 * PatchRing::BARRIER_BYTES +
                      WeightRing::BARRIER_BYTES <= SHARED_BYTES,
              "the rings do not fit in the shared memory that the host asks for");

// A consumer thread has two pixels, one above the other, in each square.
struct SquarePixels {
  static constexpr int COUNT = 2 * SQUARES;
  DEVICE static int first_x() { return threadIdx.x % 32 / 4; }
  DEVICE static int first_y() { return threadIdx.x / 32 * 2; }
  DEVICE static int dx(int pixel) { return pixel / 2 * SQUARE; }
  DEVICE static int dy(int pixel) { return pixel % 2; }
};
using Sums = Fragment<SquarePixels>;

// Brings one row of a tile's residual into L2. A block's first tile, and rows that get no turn, do without.
DEVICE void prefetch_residual(const Problem& p, const Tile& tile, int row) {
  const Geometry& g = p.geometry;
  if (tile.weight_tile != 0 || tile.y + row >= g.y.output) return;
  const u32 row_bytes = min(TILE_WIDTH, g.x.output - tile.x) * g.pixel_stride * sizeof(Element);
  prefetch_to_l2(p.residual[tile.output_slot(g)] + tile.output_offset(g, tile.x, tile.y + row), row_bytes);
}

DEVICE void produce(const Params& p, u32 index, PatchRing& patches, WeightRing& weights) {
  const Geometry& g = p.problem.geometry;
  const Tile tile(g, index);
  const u32 next = index + gridDim.x;
  const bool prefetches = next < p.tiles && p.problem.residual[0] != nullptr && g.scale.value == 1;
  const char* source = reinterpret_cast<const char*>(tile.weights(p.problem));
  Step step(tile);
#pragma unroll 1
  for (int left = tile.steps(g); left > 0; left--, step.advance(g)) {
    const int frame = step.source_frame(g, tile);
    const int frame_in_map = tile.reads_zeros(g, step.time_tap) ? -1 : g.listed ? 0 : frame;
    patches.claim(PATCH_BYTES);
    copy_box(patches.buffer(), p.input[g.listed ? frame : 0], step.k_block * BLOCK_K, step.left(g, tile),
             step.top(g, tile), frame_in_map, tile.group, patches.filled());
    patches.advance();
#pragma unroll 1
    for (int tap_y = 0; tap_y < TAPS; tap_y++, source += TAP_ROW_BYTES) {
      weights.claim(TAP_ROW_BYTES);
      copy_bytes(weights.buffer(), source, TAP_ROW_BYTES, weights.filled());
      weights.advance();
      // The last copies each ask for a row of the next tile's residual. All at once is slower than not at all.
      const int row = left * TAPS - 1 - tap_y;
      if (prefetches && row < TILE_HEIGHT) prefetch_residual(p.problem, Tile(g, next), row);
    }
  }
}

// The host lets a patch overhang the frame by one pixel at most, so that pixel's source is in the patch too.
DEVICE bool needs_mending(const Geometry& g) { return TAPS == 3 && g.padding_mode != ZEROS; }

DEVICE u32 place_in_patch(int x, int y) {
  const u32 pixel = y * PATCH_WIDTH + x;
  return pixel * ROW_BYTES + pixel / 2 % 4 * 16;  // the swizzle of its first 16 bytes
}

DEVICE void mend_pixel(const Geometry& g, u32 patch, int left, int top, int x, int y) {
  if (u32(x - left) >= PATCH_WIDTH || u32(y - top) >= PATCH_HEIGHT) return;
  const int source_x = g.x.source(x, g.padding_mode), source_y = g.y.source(y, g.padding_mode);
  const u32 from = place_in_patch(source_x - left, source_y - top), to = place_in_patch(x - left, y - top);
#pragma unroll 2
  for (u32 part = 0; part < ROW_BYTES; part += 16) copy_16_shared_bytes(patch + (to ^ part), patch + (from ^ part));
}

// Both rings are the same buffers. The copy engine fills `landed`, and this warp fills `patches`.
DEVICE void mend(const Geometry& g, const Tile& tile, PatchRing& landed, PatchRing& patches) {
  const int left = Step(tile).left(g, tile), top = Step(tile).top(g, tile), lane = threadIdx.x % 32;
#pragma unroll 1
  for (int steps = tile.steps(g); steps > 0; steps--, landed.advance(), patches.advance()) {
    landed.wait_until_filled();
#pragma unroll 1
    for (int end = 0; end < 2; end++) {
      if (u32(top + lane) < g.y.input) mend_pixel(g, patches.buffer(), left, top, end ? g.x.input : -1, top + lane);
#pragma unroll 1
      for (int x = left + lane; x < left + PATCH_WIDTH && x <= g.x.input; x += 32)
        mend_pixel(g, patches.buffer(), left, top, x, end ? g.y.input : -1);
    }
    publish_to_async_units();
    __syncwarp();
    if (lane == 0) barrier_arrive(patches.filled());
  }
}

DEVICE void pin(Sums& fragment) {
#pragma unroll
  for (int square = 0; square < SQUARES; square++) pin_registers(fragment.sums[square]);
}

// Sums the first LIVE_SQUARES squares. With none, it still keeps step with the rings.
template <int LIVE_SQUARES>
DEVICE void multiply(int steps, Sums& fragment, PatchRing& patches, WeightRing& weights) {
  const u32 first_row = warpgroup_index() * SQUARE * PATCH_PITCH;
  // A path around the loop would make the compiler copy the sums, and run every wgmma alone.
  __builtin_assume(steps > 0);
  pin(fragment);
#pragma unroll 1
  for (int step = 0; step < steps; step++) {
    patches.wait_until_filled();
    const Operand patch = Operand::at(patches.buffer() + first_row, PATCH_PITCH, SWIZZLE_64B);
#pragma unroll
    for (int tap_y = 0; tap_y < TAPS; tap_y++) {
      weights.wait_until_filled();
      const Operand taps = Operand::at(weights.buffer(), 8 * ROW_BYTES, SWIZZLE_64B);
      wgmma_begin();
#pragma unroll
      for (int tap_x = 0; tap_x < TAPS; tap_x++)
#pragma unroll
        for (int k = 0; k < ROW_BYTES; k += MMA_K * sizeof(Element))
#pragma unroll
          for (int square = 0; square < LIVE_SQUARES; square++)
            wgmma(fragment.sums[square],
                  patch.shifted_by(tap_y * PATCH_PITCH + (square * SQUARE + tap_x) * ROW_BYTES + k),
                  taps.shifted_by(tap_x * TAP_BYTES + k));
      wgmma_commit();
      // This row of taps keeps the tensor cores busy while the row before it gives back its buffers.
      wgmma_wait<1>();
      if (step > 0 || tap_y > 0) weights.release_previous();
      if (step > 0 && tap_y == 0) patches.release_previous();
      weights.advance();
    }
    patches.advance();
  }
  wgmma_wait<0>();
  weights.release_previous();
  patches.release_previous();
  pin(fragment);
}

// Squares that overhang the frame leave the tensor cores to the others, which matters on small frames.
DEVICE void consume(const Problem& p, const Tile& tile, PatchRing& patches, WeightRing& weights) {
  const Geometry& g = p.geometry;
  constexpr int HALF = ceil_div(SQUARES, 2);
  Sums fragment;
  fragment.start(p, tile);
  if (tile.y + warpgroup_index() * SQUARE >= g.y.output)
    multiply<0>(tile.steps(g), fragment, patches, weights);
  else if (tile.x + HALF * SQUARE >= g.x.output)
    multiply<HALF>(tile.steps(g), fragment, patches, weights);
  else
    multiply<SQUARES>(tile.steps(g), fragment, patches, weights);
  fragment.store(p, tile);
}

extern "C" __global__ void __launch_bounds__((CONSUMERS + 1) * WARPGROUP, 1)
conv_sm90(const __grid_constant__ Params p) {
  const u32 buffers = aligned_shared_memory();
  const u32 barriers = buffers + PatchRing::BUFFER_BYTES + WeightRing::BUFFER_BYTES;
  PatchRing patches{buffers, barriers};
  WeightRing weights{buffers + PatchRing::BUFFER_BYTES, barriers + PatchRing::BARRIER_BYTES};

  const Geometry& g = p.problem.geometry;
  PatchRing landed = patches;
  if (needs_mending(g)) landed.detour = PatchRing::BARRIER_BYTES + WeightRing::BARRIER_BYTES;

  if (threadIdx.x == 0) {
    if (needs_mending(g)) landed.init_detour();
    patches.init(CONSUMERS * WARPGROUP / 32);
    weights.init(CONSUMERS * WARPGROUP / 32);
    publish_to_async_units();
  }
  __syncthreads();

  if (warpgroup_index() == CONSUMERS) {
    shrink_registers_to<40>();
    // Whole warps part first, or the producer would lose its uniform registers.
    const int warp = warp_in_warpgroup();
    if (warp == 0) {
      if (threadIdx.x == CONSUMERS * WARPGROUP)
        for (u32 index = blockIdx.x; index < p.tiles; index += gridDim.x) produce(p, index, landed, weights);
    } else if (warp == 1 && needs_mending(g)) {
      for (u32 index = blockIdx.x; index < p.tiles; index += gridDim.x) mend(g, Tile(g, index), landed, patches);
    }
  } else {
    grow_registers_to<232>();
    for (u32 index = blockIdx.x; index < p.tiles; index += gridDim.x)
      consume(p.problem, Tile(g, index), patches, weights);
  }
}
