// What Hopper's convolutions share: their argument, their rings of patches and weights, and the products of one sum.
//
// The copy engine brings in each step's patch, whose out-of-range fill is the zero padding. Consumer warpgroups then
// take every spatial tap from that one patch by shifting their operand by whole pixels. A step's weights are
// [tap y][tap x][column][k], swizzled.
//
// The host defines PATCH_STAGES, WEIGHT_STAGES and SHARED_BYTES, and all that conv_problem.cuh lists.
#pragma once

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
static_assert(ROW_BYTES == 64, "operands use the 64-byte swizzle");

constexpr int PATCH_PITCH = PATCH_WIDTH * ROW_BYTES, PATCH_BYTES = PATCH_HEIGHT * PATCH_PITCH;
constexpr int TAP_BYTES = TILE_CHANNELS * ROW_BYTES, TAP_ROW_BYTES = TAPS * TAP_BYTES;
constexpr int PATCH_ROOM = ceil_div(PATCH_BYTES, BUFFER_ALIGNMENT) * BUFFER_ALIGNMENT;

using PatchRing = Ring<PATCH_STAGES, (1 + FRAME_PAIRS) * PATCH_ROOM>;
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

// Brings one row of a tile's residual into L2.
DEVICE void prefetch_residual(const Problem& p, const Tile& tile, int row) {
  const Geometry& g = p.geometry;
  if (tile.weight_tile != 0 || tile.y + row >= g.y.output) return;
  const u32 row_bytes = min(TILE_WIDTH, g.x.output - tile.x) * g.pixel_stride * sizeof(Element);
  prefetch_to_l2(p.residual[tile.output_slot(g)] + tile.output_offset(g, tile.x, tile.y + row), row_bytes);
}

DEVICE void copy_patch(const Params& p, const Tile& tile, const Step& step, u32 destination, u32 barrier) {
  const Geometry& g = p.problem.geometry;
  const int frame = step.source_frame(g, tile);
  const int frame_in_map = tile.reads_zeros(g, step.time_tap) ? -1 : g.listed ? 0 : frame;
  copy_box(destination, p.input[g.listed ? frame : 0], step.k_block * BLOCK_K, step.left(g, tile), step.top(g, tile),
           frame_in_map, tile.group, barrier);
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

// For one warp.
DEVICE void mend_border(const Geometry& g, u32 patch, int left, int top) {
  const int lane = threadIdx.x % 32;
#pragma unroll 1
  for (int end = 0; end < 2; end++) {
    if (u32(top + lane) < g.y.input) mend_pixel(g, patch, left, top, end ? g.x.input : -1, top + lane);
#pragma unroll 1
    for (int x = left + lane; x < left + PATCH_WIDTH && x <= g.x.input; x += 32)
      mend_pixel(g, patch, left, top, x, end ? g.y.input : -1);
  }
}

// For one warp, once it has changed a patch.
DEVICE void hand_to_consumers(const PatchRing& patches) {
  publish_to_async_units();
  __syncwarp();
  if (threadIdx.x % 32 == 0) barrier_arrive(patches.filled());
}

DEVICE void pin(Sums& fragment) {
#pragma unroll
  for (int square = 0; square < SQUARES; square++) pin_registers(fragment.sums[square]);
}

// Sums ROWS x COLUMNS taps of the first LIVE_SQUARES squares. With none, it still keeps step with the rings.
template <int LIVE_SQUARES, int ROWS, int COLUMNS>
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
    for (int tap_y = 0; tap_y < ROWS; tap_y++) {
      weights.wait_until_filled();
      const Operand taps = Operand::at(weights.buffer(), 8 * ROW_BYTES, SWIZZLE_64B);
      wgmma_begin();
#pragma unroll
      for (int tap_x = 0; tap_x < COLUMNS; tap_x++)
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
template <int ROWS = TAPS, int COLUMNS = TAPS>
DEVICE void multiply_within_frame(const Geometry& g, const Tile& tile, int steps, Sums& fragment, PatchRing& patches,
                                  WeightRing& weights) {
  constexpr int HALF = ceil_div(SQUARES, 2);
  if (tile.y + warpgroup_index() * SQUARE >= g.y.output)
    multiply<0, ROWS, COLUMNS>(steps, fragment, patches, weights);
  else if (HALF < SQUARES && tile.x + HALF * SQUARE >= g.x.output)
    multiply<HALF, ROWS, COLUMNS>(steps, fragment, patches, weights);
  else
    multiply<SQUARES, ROWS, COLUMNS>(steps, fragment, patches, weights);
}

// `landed` and `patches` are the same buffers. With a detour, the copy engine fills the first, and the warp that then
// works on a patch fills the second.
struct Rings {
  PatchRing landed, patches;
  WeightRing weights;

  DEVICE explicit Rings(bool with_detour) {
    const u32 buffers = aligned_shared_memory();
    const u32 barriers = buffers + PatchRing::BUFFER_BYTES + WeightRing::BUFFER_BYTES;
    landed = patches = {buffers, barriers};
    weights = {buffers + PatchRing::BUFFER_BYTES, barriers + PatchRing::BARRIER_BYTES};
    if (with_detour) landed.detour = PatchRing::BARRIER_BYTES + WeightRing::BARRIER_BYTES;

    if (threadIdx.x == 0) {
      if (with_detour) landed.init_detour();
      patches.init(CONSUMERS * WARPGROUP / 32);
      weights.init(CONSUMERS * WARPGROUP / 32);
      publish_to_async_units();
    }
    __syncthreads();
  }
};
