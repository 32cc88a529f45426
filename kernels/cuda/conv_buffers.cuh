// What the convolutions of the sm80, sm75 and simt routes share: their argument, their warps, and how patches and
// weights lie in shared memory.
//
// The host defines WARPS, and all that conv_problem.cuh and slots.cuh list.
#pragma once

#include "conv_epilogue.cuh"
#include "slots.cuh"

struct Params {
  const StoredRun* input[MAX_INPUTS];  // dense frames of [y][x][group][run]
  Problem problem;
};
static_assert(sizeof(Params) == PARAMS_BYTES, "the host lays out Params differently");

constexpr int THREADS = WARPS * 32, WARP_ROWS = TILE_HEIGHT / WARPS;
static_assert(TILE_WIDTH == 16 && TILE_HEIGHT % WARPS == 0, "a warp owns whole rows of 16 pixels");

// A thread has two pixels, half a row apart, in each of its warp's rows.
struct RowPixels {
  static constexpr int COUNT = 2 * WARP_ROWS;
  DEVICE static int first_x() { return threadIdx.x % 32 / 4; }
  DEVICE static int first_y() { return threadIdx.x / 32 * WARP_ROWS; }
  DEVICE static int dx(int pixel) { return pixel % 2 * 8; }
  DEVICE static int dy(int pixel) { return pixel / 2; }
};
using Sums = Fragment<RowPixels>;

// A patch is [run][y][x], and a column of taps is [tap y][run][column].
// Neighbouring pixels have neighbouring slots, so reads are free of bank conflicts however a tap shifts them.
// The gap between runs does the same for the eight slots that are written together.
constexpr int PATCH_PIXELS = PATCH_HEIGHT * PATCH_WIDTH;
constexpr int PATCH_RUN_STRIDE = ceil_div(PATCH_PIXELS, 8) * 8 + 8 / BLOCK_RUNS;
constexpr int PATCH_SLOTS = BLOCK_RUNS * PATCH_RUN_STRIDE;

struct Shape {
  static constexpr int ROWS = WARP_ROWS, COLUMNS = TILE_CHANNELS, RUNS = BLOCK_RUNS, SHIFTS = TAPS;
  static constexpr int EIGHT_LINES = 8, TILE_STRIDE = PATCH_WIDTH, SHIFT_STRIDE = RUNS * COLUMNS;
  static constexpr bool COLUMNS_ACROSS = false;

  DEVICE static int row_slot(int x, int run) { return run * PATCH_RUN_STRIDE + x; }
  DEVICE static int column_slot(int column, int run) { return run * COLUMNS + column; }
};
