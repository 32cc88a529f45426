// The matrix product on Hopper. A block computes one tile after another: a producer thread has the copy engine fill a
// ring of buffers, and two consumer warpgroups each multiply half of the tile's rows.
//
// The host defines RING_STAGES, SHARED_BYTES and B_BY_ROWS (1 if B's columns, and not its depth, are contiguous),
// and all that gemm_problem.cuh lists.
#include "gemm_problem.cuh"
#include "hopper.cuh"
#include "wgmma.cuh"

struct Params {
  TensorMap a, b;  // each over (contiguous axis, other axis, item)
  Product product;
  int a_has_items, b_has_items;  // 0 where one matrix serves every item
};
static_assert(sizeof(Params) == PARAMS_BYTES, "the host lays out Params differently");

constexpr int MMA_ROWS = 64, MMA_K = 16, CONSUMERS = TILE_ROWS / MMA_ROWS;
constexpr int LINE = 64, LINE_BYTES = LINE * sizeof(Element), EIGHT_LINES = 8 * LINE_BYTES;
static_assert(CONSUMERS == 2, "the register split below is for two consumers");
static_assert(BLOCK_K == LINE, "operands use the 128-byte swizzle");

// B by rows comes as squares of LINE x LINE, side by side.
constexpr int A_BYTES = TILE_ROWS * LINE_BYTES, SQUARE_BYTES = LINE * LINE_BYTES;
constexpr int STAGE_BYTES = A_BYTES + TILE_COLUMNS * LINE_BYTES;
using Buffers = Ring<RING_STAGES, STAGE_BYTES>;
static_assert(BUFFER_ALIGNMENT + Buffers::BUFFER_BYTES + Buffers::BARRIER_BYTES <= SHARED_BYTES,
              "the ring does not fit in the shared memory that the host asks for");

DEVICE void produce(const Params& p, const Tile& tile, Buffers& ring) {
  const int a_item = tile.item * p.a_has_items, b_item = tile.item * p.b_has_items;
  int a_k = 0, a_row = tile.row;
#pragma unroll 1
  for (int k = 0; k < p.product.depth; k += BLOCK_K, a_k += BLOCK_K, ring.advance()) {
    if (a_k == p.product.slab_depth) a_k = 0, a_row += p.product.slab_rows;
    ring.claim(STAGE_BYTES);
    const u32 b = ring.buffer() + A_BYTES;
    copy_box(ring.buffer(), p.a, a_k, a_row, a_item, 0, 0, ring.filled());
    if (B_BY_ROWS) {
#pragma unroll
      for (int i = 0; i < TILE_COLUMNS / LINE; i++)
        copy_box(b + i * SQUARE_BYTES, p.b, tile.column + i * LINE, k, b_item, 0, 0, ring.filled());
    } else {
      copy_box(b, p.b, k, tile.column, b_item, 0, 0, ring.filled());
    }
  }
}

DEVICE void consume(const Product& p, const Tile& tile, Buffers& ring) {
  const int steps = ceil_div(p.depth, BLOCK_K);
  float sums[TILE_COLUMNS / 2] = {};
  // A path around the loop would make the compiler copy the sums, and run every wgmma alone.
  __builtin_assume(steps > 0);
  pin_registers(sums);
#pragma unroll 1
  for (int step = 0; step < steps; step++, ring.advance()) {
    ring.wait_until_filled();
    const Operand a = Operand::at(ring.buffer() + warpgroup_index() * MMA_ROWS * LINE_BYTES, EIGHT_LINES, SWIZZLE_128B);
    const Operand b = Operand::at(ring.buffer() + A_BYTES, EIGHT_LINES, SWIZZLE_128B, SQUARE_BYTES);
    wgmma_begin();
#pragma unroll
    for (int k = 0; k < BLOCK_K; k += MMA_K)
      wgmma(sums, a.shifted_by(k * sizeof(Element)), b.shifted_by(k * (B_BY_ROWS ? LINE_BYTES : sizeof(Element))));
    wgmma_commit();
    wgmma_wait<1>();
    if (step > 0) ring.release_previous();
  }
  wgmma_wait<0>();
  ring.release_previous();
  pin_registers(sums);
  store_sums(p, tile.item, tile.row + threadIdx.x / 32 * 16, tile.column, sums);
}

extern "C" __global__ void __launch_bounds__((CONSUMERS + 1) * WARPGROUP, 1)
gemm_sm90(const __grid_constant__ Params p) {
  const u32 buffers = aligned_shared_memory();
  Buffers ring{buffers, buffers + Buffers::BUFFER_BYTES};
  if (threadIdx.x == 0) {
    ring.init(CONSUMERS * WARPGROUP / 32);
    publish_to_async_units();
  }
  __syncthreads();

  const Product& product = p.product;
  if (warpgroup_index() == CONSUMERS) {
    shrink_registers_to<40>();
    if (threadIdx.x == CONSUMERS * WARPGROUP)
      for (u32 index = blockIdx.x; index < product.tiles; index += gridDim.x) produce(p, Tile(product, index), ring);
  } else {
    grow_registers_to<232>();
    for (u32 index = blockIdx.x; index < product.tiles; index += gridDim.x)
      consume(product, Tile(product, index), ring);
  }
}
