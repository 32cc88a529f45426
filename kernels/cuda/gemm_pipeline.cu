// The matrix product of the sm80, sm75 and simt routes. A block computes one tile. While it multiplies one step's rows
// and columns, those of the next steps arrive in the other STAGES - 1 buffers.
//
// The host defines ENTRY, WARP_ROWS, WARP_COLUMNS, STAGES and B_BY_ROWS, and all that gemm_problem.cuh and slots.cuh
// list.
#include "gemm_problem.cuh"
#include "slots.cuh"

// A matrix as lines of whole runs: A by rows, and B by columns unless B_BY_ROWS. Strides are in runs.
struct Lines {
  const StoredRun* first;
  i64 item_stride, stride;
};

struct Params {
  Lines a, b;
  Product product;
};
static_assert(sizeof(Params) == PARAMS_BYTES, "the host lays out Params differently");

constexpr int WARPS_ACROSS = TILE_COLUMNS / WARP_COLUMNS, THREADS = TILE_ROWS / WARP_ROWS * WARPS_ACROSS * 32;

// A line's runs stay together in shared memory, or cp.async would fetch each one by itself. They trade places within
// the line, so that eight neighbouring lines start in different banks.
template <int RUNS>
DEVICE int slot_of(u32 line, u32 run) {
  return line * RUNS + (run ^ line % 8 * (RUNS < 8 ? RUNS : 8) / 8);
}

// A buffer is A's lines, then B's.
struct Shape {
  static constexpr int ROWS = WARP_ROWS / 16, COLUMNS = WARP_COLUMNS, RUNS = BLOCK_K / RUN, SHIFTS = 1;
  static constexpr int EIGHT_LINES = 8 * RUNS, TILE_STRIDE = 16 * RUNS, SHIFT_STRIDE = 0;
  static constexpr bool COLUMNS_ACROSS = B_BY_ROWS;
  static constexpr int EIGHT_DEEP = TILE_COLUMNS;

  DEVICE static int row_slot(u32 row, u32 run) { return slot_of<RUNS>(row, run); }
  DEVICE static int column_slot(u32 column, u32 run) { return slot_of<RUNS>(column, run); }
  DEVICE static int slot_across(u32 depth, u32 run) { return slot_of<TILE_COLUMNS / RUN>(depth, run); }
};
constexpr int A_SLOTS = TILE_ROWS * Shape::RUNS, BUFFER_SLOTS = A_SLOTS + TILE_COLUMNS * Shape::RUNS;
static_assert(STAGES * BUFFER_SLOTS * SLOT_BYTES == SHARED_BYTES, "the host sizes shared memory differently");
static_assert(!B_BY_ROWS || WARP_COLUMNS % 64 == 0, "runs trade places only within a warp's columns");
using StepCopies = Copies<BUFFER_SLOTS / THREADS>;

struct Span {
  int first, end;
};

// This thread's share of LINES lines of LENGTH values, which start at slot FIRST. Past the ends it fills in zeros.
template <int FIRST, int LINES, int LENGTH>
DEVICE void start_lines(StepCopies& copies, int buffer, const Lines& matrix, int item, Span lines, Span values) {
  constexpr int RUNS = LENGTH / RUN, AT_ONCE = THREADS / RUNS;
  static_assert(LINES % AT_ONCE == 0 && AT_ONCE % 8 == 0, "a thread's copies all trade places alike");
  const int line = lines.first + threadIdx.x / RUNS, run = values.first / RUN + threadIdx.x % RUNS;
  const int lines_left = run * RUN < values.end ? lines.end - line : 0;
  const int slot = buffer + FIRST + slot_of<RUNS>(threadIdx.x / RUNS, threadIdx.x % RUNS);
  const StoredRun* source = matrix.first + opaque(item * matrix.item_stride + line * matrix.stride + run);
#pragma unroll
  for (int i = 0; i < LINES / AT_ONCE; i++, source += AT_ONCE * matrix.stride) {
    const bool outside = i * AT_ONCE >= lines_left;
    copies.start(FIRST / THREADS + i, slot + i * THREADS, outside ? matrix.first : source, outside);
  }
}

DEVICE void start_step(StepCopies& copies, int buffer, const Params& p, const Tile& tile, int step) {
  const Span rows{tile.row, p.product.rows}, columns{tile.column, p.product.columns};
  const Span depth{step * BLOCK_K, p.product.depth};
  if (depth.first >= depth.end) return;
  start_lines<0, TILE_ROWS, BLOCK_K>(copies, buffer, p.a, tile.item, rows, depth);
  if constexpr (B_BY_ROWS)
    start_lines<A_SLOTS, BLOCK_K, TILE_COLUMNS>(copies, buffer, p.b, tile.item, depth, columns);
  else
    start_lines<A_SLOTS, TILE_COLUMNS, BLOCK_K>(copies, buffer, p.b, tile.item, columns, depth);
}

extern "C" __global__ void __launch_bounds__(THREADS) ENTRY(const Params p) {
  const Tile tile(p.product, blockIdx.x);
  const int warp_row = threadIdx.x / 32 / WARPS_ACROSS * WARP_ROWS;
  const int warp_column = threadIdx.x / 32 % WARPS_ACROSS * WARP_COLUMNS;
  const int first_row = warp_row * Shape::RUNS;
  const int first_column = A_SLOTS + (B_BY_ROWS ? warp_column / RUN : warp_column * Shape::RUNS);

#pragma unroll
  for (int step = 0; step < STAGES - 1; step++) {
    StepCopies copies;
    start_step(copies, step * BUFFER_SLOTS, p, tile, step);
    copies.finish<STAGES - 2>();
  }
  float sums[Shape::ROWS][WARP_COLUMNS / 2] = {};
  constexpr int LAST_BUFFER = (STAGES - 1) * BUFFER_SLOTS;
  int buffer = 0, free_buffer = LAST_BUFFER;
#pragma unroll 1
  for (int step = 0; step < ceil_div(p.product.depth, BLOCK_K); step++) {
    __syncthreads();
    StepCopies copies;
    start_step(copies, free_buffer, p, tile, step + STAGES - 1);
    multiply<Shape>(sums, buffer + first_row, buffer + first_column);
    copies.finish<STAGES - 2>();
    free_buffer = buffer;
    buffer = buffer == LAST_BUFFER ? 0 : buffer + BUFFER_SLOTS;
  }
#pragma unroll
  for (int i = 0; i < Shape::ROWS; i++)
    store_sums(p.product, tile.item, tile.row + warp_row + 16 * i, tile.column + warp_column, sums[i]);
}
