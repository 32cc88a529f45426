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
static_assert(STAGES * BUFFER_SLOTS * SLOT_BYTES == SHARED_BYTES, "the host sizes shared memory differently");

constexpr int LINES_AT_ONCE = THREADS / Shape::RUNS;
constexpr int A_COPIES = TILE_ROWS / LINES_AT_ONCE, B_COPIES = TILE_COLUMNS / LINES_AT_ONCE;
static_assert(TILE_ROWS % LINES_AT_ONCE == 0 && TILE_COLUMNS % LINES_AT_ONCE == 0, "every thread copies as much");
using StepCopies = Copies<A_COPIES + B_COPIES>;

// This thread's copies of one operand for one step, which are numbers FIRST and on of that step's copies.
template <int FIRST>
struct LineCopies {
  const Lines& lines;
  const StoredRun* source;
  int slot, lines_left;

  DEVICE LineCopies(const Lines& lines, int item, int first, int end, int step, int buffer, int depth) : lines(lines) {
    const int line = threadIdx.x / Shape::RUNS, run_in_step = threadIdx.x % Shape::RUNS;
    const int run = step * Shape::RUNS + run_in_step;
    lines_left = run * RUN < depth ? end - first - line : 0;
    slot = buffer + Shape::row_slot(line, run_in_step);
    source = lines.first + opaque(item * lines.item_stride + (first + line) * lines.stride + run);
  }

  // Call with each number in turn.
  DEVICE void start(StepCopies& copies, int number) {
    const bool outside = (number - FIRST) * LINES_AT_ONCE >= lines_left;
    copies.start(number, slot + number * THREADS, outside ? lines.first : source, outside);
    source += LINES_AT_ONCE * lines.stride;
  }
};

// Steps past the last are filled with zeros, which costs less than a branch.
struct StepLoader {
  LineCopies<0> a;
  LineCopies<A_COPIES> b;
  StepCopies copies;

  DEVICE StepLoader(const Params& p, const Tile& tile, int step, int buffer)
      : a(p.a, tile.item, tile.row, p.product.rows, step, buffer, p.product.depth),
        b(p.b, tile.item, tile.column, p.product.columns, step, buffer, p.product.depth) {}

  DEVICE void start(int part, int parts) {
    constexpr int COUNT = A_COPIES + B_COPIES;
#pragma unroll
    for (int i = 0; i < COUNT; i++)
      if (i * parts * SPREAD / 4 / COUNT == part) i < A_COPIES ? a.start(copies, i) : b.start(copies, i);
  }
};

extern "C" __global__ void __launch_bounds__(THREADS) ENTRY(const Params p) {
  const Product& product = p.product;
  const Tile tile(product, blockIdx.x);
  const int warp_row = threadIdx.x / 32 / WARPS_ACROSS * WARP_ROWS;
  const int warp_column = threadIdx.x / 32 % WARPS_ACROSS * WARP_COLUMNS;
  const int steps = ceil_div(product.depth, BLOCK_K);

#pragma unroll
  for (int step = 0; step < STAGES - 1; step++) {
    StepLoader loader(p, tile, step, step * BUFFER_SLOTS);
    loader.start(0, 1);
    loader.copies.finish<STAGES - 2>();
  }
  float sums[Shape::ROWS][WARP_COLUMNS / 2] = {};
  int buffer = 0, free_buffer = (STAGES - 1) * BUFFER_SLOTS;
#pragma unroll 1
  for (int step = 0; step < steps; step++) {
    __syncthreads();
    StepLoader loader(p, tile, step + STAGES - 1, free_buffer);
    multiply<Shape>(sums, buffer + warp_row * Shape::RUNS, buffer + (TILE_ROWS + warp_column) * Shape::RUNS,
                    [&loader](int part, int parts) { loader.start(part, parts); });
    loader.copies.finish<STAGES - 2>();
    free_buffer = buffer;
    buffer = buffer == (STAGES - 1) * BUFFER_SLOTS ? 0 : buffer + BUFFER_SLOTS;
  }
  StepCopies().finish();
#pragma unroll
  for (int i = 0; i < Shape::ROWS; i++)
    store_sums(product, tile.item, tile.row + warp_row + 16 * i, tile.column + warp_column, sums[i]);
}
