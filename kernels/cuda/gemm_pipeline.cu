// The matrix product of the sm80, sm75 and simt routes. A block computes one tile. While it multiplies one step's rows
// and columns, those of the next steps arrive in the other STAGES - 1 buffers.
//
// The host defines ENTRY, WARP_ROWS, WARP_COLUMNS, STAGES, B_BY_ROWS and SLABS (0 if A has only one), and all that
// gemm_problem.cuh and slots.cuh list.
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

// This thread's share of LINES lines of LENGTH values in each step, which go to slot FIRST and on. The depth runs along
// the lines, or with DEEP_LINES across them. Past the matrix's ends it fills in zeros.
template <int FIRST, int LINES, int LENGTH, bool DEEP_LINES>
struct LineCopier {
  static constexpr int RUNS = LENGTH / RUN, AT_ONCE = THREADS / RUNS;
  static_assert(LINES % AT_ONCE == 0 && AT_ONCE % 8 == 0, "a thread's copies all trade places alike");

  const StoredRun* source;
  i64 stride;
  int lines_left, values_left;

  // The tile starts at `first` of `count` rows or columns.
  DEVICE LineCopier(const Lines& matrix, int item, int first, int count, int depth) : stride(matrix.stride) {
    const int line = threadIdx.x / RUNS + (DEEP_LINES ? 0 : first);
    const int value = threadIdx.x % RUNS * RUN + (DEEP_LINES ? first : 0);
    source = matrix.first + item * matrix.item_stride + line * stride + value / RUN;
    lines_left = (DEEP_LINES ? depth : count) - line, values_left = (DEEP_LINES ? count : depth) - value;
  }

  DEVICE void start_step(StepCopies& copies, int buffer) {
    const int slot = buffer + FIRST + slot_of<RUNS>(threadIdx.x / RUNS, threadIdx.x % RUNS);
#pragma unroll
    for (int i = 0; i < LINES / AT_ONCE; i++)
      copies.start(FIRST / THREADS + i, slot + i * THREADS, source + i * AT_ONCE * stride,
                   values_left <= 0 || lines_left <= i * AT_ONCE);
    source += DEEP_LINES ? BLOCK_K * stride : RUNS;
    (DEEP_LINES ? lines_left : values_left) -= BLOCK_K;
  }
};

// The buffers, and the copies that fill them in turn.
struct Ring {
  LineCopier<0, TILE_ROWS, BLOCK_K, false> a;
  LineCopier<A_SLOTS, B_BY_ROWS ? BLOCK_K : TILE_COLUMNS, B_BY_ROWS ? TILE_COLUMNS : BLOCK_K, B_BY_ROWS> b;
  const Product& product;
  int full = BUFFER_SLOTS, free = 0, depth_in_slab = 0;

  DEVICE Ring(const Params& p, const Tile& tile)
      : a(p.a, tile.item, tile.row, p.product.rows, p.product.depth),
        b(p.b, tile.item, tile.column, p.product.columns, p.product.depth),
        product(p.product) {
#pragma unroll
    for (int step = 0; step < STAGES - 1; step++) {
      StepCopies copies;
      start_step(copies);
      advance(copies);
    }
  }

  DEVICE void start_step(StepCopies& copies) {
    a.start_step(copies, free);
    b.start_step(copies, free);
    if (SLABS && (depth_in_slab += BLOCK_K) == product.slab_depth) {
      a.source += product.slab_rows * a.stride - product.slab_depth / RUN;
      depth_in_slab = 0;
    }
  }

  // Afterwards `full` holds the next step, and every warp has left `free`.
  DEVICE void advance(StepCopies& copies) {
    copies.finish<STAGES - 2>();
    __syncthreads();
    free = full;
    full = full == (STAGES - 1) * BUFFER_SLOTS ? 0 : full + BUFFER_SLOTS;
  }
};

using Sums = float[Shape::ROWS][WARP_COLUMNS / 2];

#if BEFORE_AMPERE

DEVICE void multiply_steps(Sums& sums, Ring& ring, int steps, int first_row, int first_column) {
#pragma unroll 1
  for (int step = 0; step < steps; step++) {
    StepCopies copies;
    // The branch also keeps the compiler from putting the loads off until their use.
    if (step + 1 < steps) ring.start_step(copies);
    multiply<Shape>(sums, ring.full + first_row, ring.full + first_column);
    ring.advance(copies);
  }
}

#else

// Copies take no registers here, which leaves room to load operands ahead. The tensor cores then have work to do
// while a warp passes the barrier.
DEVICE void multiply_steps(Sums& sums, Ring& ring, int steps, int first_row, int first_column) {
  static_assert(Shape::RUNS % 4 == 0, "a step ends with the operands that it started with");
  Operands<Shape> operands[2];
  operands[0].load(ring.full + first_row, ring.full + first_column, 0);
#pragma unroll 1
  for (int step = 0; step < steps; step++) {
    StepCopies copies;
#pragma unroll
    for (int run = 0; run < Shape::RUNS; run += 2) {
      const int next_run = (run + 2) % Shape::RUNS;
      if (next_run == 0) ring.advance(copies);
      operands[next_run / 2 % 2].load(ring.full + first_row, ring.full + first_column, next_run);
      if (run == 0) ring.start_step(copies);
      operands[run / 2 % 2].multiply(sums);
    }
  }
  StepCopies().finish();
}

#endif

extern "C" __global__ void __launch_bounds__(THREADS) ENTRY(const Params p) {
  const Tile tile(p.product, blockIdx.x);
  const int warp_row = threadIdx.x / 32 / WARPS_ACROSS * WARP_ROWS;
  const int warp_column = threadIdx.x / 32 % WARPS_ACROSS * WARP_COLUMNS;
  const int first_column = A_SLOTS + (B_BY_ROWS ? warp_column / RUN : warp_column * Shape::RUNS);

  Ring ring(p, tile);
  Sums sums = {};
  multiply_steps(sums, ring, ceil_div(p.product.depth, BLOCK_K), warp_row * Shape::RUNS, first_column);
#pragma unroll
  for (int i = 0; i < Shape::ROWS; i++)
    store_sums(p.product, tile.item, tile.row + warp_row + 16 * i, tile.column + warp_column, sums[i]);
}
