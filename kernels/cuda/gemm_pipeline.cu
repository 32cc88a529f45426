// The matrix product of the sm80, sm75 and simt routes. A block computes one tile. While it multiplies one step's rows
// and columns, the next step's arrive in a second buffer.
//
// The host defines ENTRY, WARP_ROWS and WARP_COLUMNS, and all that gemm_problem.cuh and slots.cuh list.
#include "gemm_problem.cuh"
#include "slots.cuh"

// Rows of A or columns of B, each of whole runs along the depth. Strides are in runs.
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

// A buffer is [the tile's rows, then its columns][run]. A line's runs stay together, or cp.async would fetch each one
// by itself. They trade places within the line, so that eight neighbouring lines start in different banks.
struct Shape {
  static constexpr int ROWS = WARP_ROWS / 16, COLUMNS = WARP_COLUMNS, RUNS = BLOCK_K / RUN, SHIFTS = 1;
  static constexpr int EIGHT_LINES = 8 * RUNS, TILE_STRIDE = 16 * RUNS, SHIFT_STRIDE = 0;

  DEVICE static int row_slot(u32 row, u32 run) { return row * RUNS + (run ^ row % 8 * RUNS / 8); }
  DEVICE static int column_slot(u32 column, u32 run) { return row_slot(column, run); }
};
constexpr int BUFFER_SLOTS = (TILE_ROWS + TILE_COLUMNS) * Shape::RUNS;
static_assert(2 * BUFFER_SLOTS * SLOT_BYTES == SHARED_BYTES, "the host sizes shared memory differently");

constexpr int LINES_AT_ONCE = THREADS / Shape::RUNS;
constexpr int A_COPIES = TILE_ROWS / LINES_AT_ONCE, B_COPIES = TILE_COLUMNS / LINES_AT_ONCE;
static_assert(TILE_ROWS % LINES_AT_ONCE == 0 && TILE_COLUMNS % LINES_AT_ONCE == 0, "every thread copies as much");
using StepCopies = Copies<A_COPIES + B_COPIES>;

// This thread's copies of one operand, which are numbers FIRST to FIRST + COUNT of its step.
template <int FIRST, int COUNT>
DEVICE void start_lines(StepCopies& copies, const Lines& lines, int item, int first, int end, int step, int depth) {
  const int line = threadIdx.x / Shape::RUNS, run_in_step = threadIdx.x % Shape::RUNS;
  const int run = step * Shape::RUNS + run_in_step, lines_left = run * RUN < depth ? end - first - line : 0;
  const int slot = step % 2u * BUFFER_SLOTS + Shape::row_slot(line, run_in_step);
  const StoredRun* source = lines.first + opaque(item * lines.item_stride + (first + line) * lines.stride + run);
#pragma unroll
  for (int i = 0; i < COUNT; i++, source += LINES_AT_ONCE * lines.stride) {
    const bool outside = i * LINES_AT_ONCE >= lines_left;
    copies.start(FIRST + i, slot + (FIRST + i) * THREADS, outside ? lines.first : source, outside);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS) ENTRY(const Params p) {
  const Product& product = p.product;
  const Tile tile(product, blockIdx.x);
  const int warp_row = threadIdx.x / 32 / WARPS_ACROSS * WARP_ROWS;
  const int warp_column = threadIdx.x / 32 % WARPS_ACROSS * WARP_COLUMNS;
  const int steps = ceil_div(product.depth, BLOCK_K);
  const auto start_step = [&](StepCopies& copies, int step) {
    start_lines<0, A_COPIES>(copies, p.a, tile.item, tile.row, product.rows, step, product.depth);
    start_lines<A_COPIES, B_COPIES>(copies, p.b, tile.item, tile.column, product.columns, step, product.depth);
  };

  StepCopies first;
  start_step(first, 0);
  first.finish();
  float sums[Shape::ROWS][WARP_COLUMNS / 2] = {};
#pragma unroll 1
  for (int step = 0; step < steps; step++) {
    __syncthreads();
    StepCopies copies;
    if (step + 1 < steps) start_step(copies, step + 1);
    const int buffer = step % 2u * BUFFER_SLOTS;
    multiply<Shape>(sums, buffer + warp_row * Shape::RUNS, buffer + (TILE_ROWS + warp_column) * Shape::RUNS);
    copies.finish();
  }
#pragma unroll
  for (int i = 0; i < Shape::ROWS; i++)
    store_sums(product, tile.item, tile.row + warp_row + 16 * i, tile.column + warp_column, sums[i]);
}
