// Implicit-GEMM convolution with nothing but fp32 multiply-adds, for any card and for ZLUDA.
// The host defines all that conv_pipeline.cuh lists.
#include "conv_pipeline.cuh"

// Values are widened on their way in. A slot's first four channels are here, and its last four SLOTS further on.
extern __shared__ float4 shared[];
static_assert(2 * SLOTS * sizeof(float4) == SHARED_BYTES, "the host sizes shared memory differently");

struct Slots {
  DEVICE static void put(int slot, const StoredRun& stored) {
    const Run run = unpack(stored);
    shared[slot] = {run.value[0], run.value[1], run.value[2], run.value[3]};
    shared[slot + SLOTS] = {run.value[4], run.value[5], run.value[6], run.value[7]};
  }
};

DEVICE void multiply(Sums& fragment, int patch, int weights) {
  static_assert(BLOCK_RUNS == 1, "a stage is one run deep");
  // Not unrolled, to stay within the instruction cache.
#pragma unroll 1
  for (u32 pass = 0; pass < 2 * TAPS; pass++) {
    const int tap_y = pass / 2, half = pass % 2 * SLOTS;
    const float4* pixels = shared + half + patch + tap_y * PATCH_WIDTH + RowPixels::first_x();
    const float4* columns = shared + half + weights + tap_y * TILE_CHANNELS + threadIdx.x % Sums::LANES * 2;

    float4 a[RowPixels::COUNT];
#pragma unroll
    for (int pixel = 0; pixel < RowPixels::COUNT; pixel++)
      a[pixel] = pixels[RowPixels::dy(pixel) * PATCH_WIDTH + RowPixels::dx(pixel)];
#pragma unroll
    for (int i = 0; i < Sums::CHANNELS; i++) {
      const float4 b = columns[i / 2 * 8 + i % 2];
#pragma unroll
      for (int pixel = 0; pixel < RowPixels::COUNT; pixel++) {
        float& sum = fragment.sum(pixel, i);
        sum = fmaf(a[pixel].w, b.w, fmaf(a[pixel].z, b.z, fmaf(a[pixel].y, b.y, fmaf(a[pixel].x, b.x, sum))));
      }
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_TOGETHER) conv_simt(const Params p) {
  convolve_tile<HeldCopies<Slots>>(p, [](Sums& fragment, int patch, int weights) { multiply(fragment, patch, weights); });
}
