// Implicit-GEMM convolution on the tensor cores of Turing (sm75) and of Ampere and later cards (sm80).
// The host defines ENTRY, and all that conv_pipeline.cuh lists. BEFORE_AMPERE selects the sm75 kernel.
#include "conv_pipeline.cuh"
#include "warp_ptx.cuh"

extern __shared__ uint4 shared[];
static_assert(SLOTS * sizeof(uint4) == SHARED_BYTES, "the host sizes shared memory differently");

#if BEFORE_AMPERE

struct Slots {
  DEVICE static void put(int slot, const StoredRun& run) { shared[slot] = run.bits[0]; }
};
using Copies = HeldCopies<Slots>;

DEVICE void mma(float* sums, uint4 a, u32 b_first, u32 b_second) {
  mma_16x8x8(sums, a.x, a.y, b_first);
  mma_16x8x8(sums, a.z, a.w, b_second);
}

#else

struct Copies {
  DEVICE void start(int, int slot, const StoredRun* source, bool as_zeros) {
    copy_async(shared + slot, source, as_zeros);
  }
  DEVICE void finish() { wait_for_async_copies(); }
};

DEVICE void mma(float* sums, uint4 a, u32 b_first, u32 b_second) { mma_16x8x16(sums, a, b_first, b_second); }

#endif

// One mma covers a row of 16 pixels by 8 columns, two runs deep.
DEVICE void multiply(Sums& fragment, int patch, int weights) {
  const int lane = threadIdx.x % 32;
  const uint4* pixels = shared + patch + lane / 16 * PATCH_RUN_STRIDE + lane % 16;
  const uint4* columns = shared + weights + lane / 8 % 2 * TILE_CHANNELS + lane / 16 * 8 + lane % 8;
#pragma unroll
  for (int run = 0; run < BLOCK_RUNS; run += 2) {
    // The taps of one column read the same rows, so each row is loaded once for all of them.
    uint4 rows[WARP_ROWS + TAPS - 1];
#pragma unroll
    for (int tap_y = 0; tap_y < TAPS; tap_y++) {
#pragma unroll
      for (int row = tap_y == 0 ? 0 : WARP_ROWS - 1 + tap_y; row < WARP_ROWS + tap_y; row++)
        rows[row] = load_matrices(pixels + run * PATCH_RUN_STRIDE + row * PATCH_WIDTH);
#pragma unroll
      for (int column = 0; column < TILE_CHANNELS; column += 16) {
        const uint4 b = load_matrices(columns + (tap_y * BLOCK_RUNS + run) * TILE_CHANNELS + column);
#pragma unroll
        for (int row = 0; row < WARP_ROWS; row++) mma(fragment.sums[row] + column / 2, rows[row + tap_y], b.x, b.y);
#pragma unroll
        for (int row = 0; row < WARP_ROWS; row++) mma(fragment.sums[row] + column / 2 + 4, rows[row + tap_y], b.z, b.w);
      }
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_TOGETHER) ENTRY(const Params p) {
  convolve_tile<Copies>(p, [](Sums& fragment, int patch, int weights) { multiply(fragment, patch, weights); });
}
