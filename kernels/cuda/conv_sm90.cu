// Implicit-GEMM convolution on Hopper, by the direct algorithm.
//
// A block computes one tile after another. One thread fills the rings of conv_rings.cuh, and two warpgroups multiply.
// For any padding other than zeros, a patch first goes to a warp that mends its border.
//
// The host also defines BOX_SUMS, as 1 for the phases of box_upsampling.py, or as 0.
#include "conv_rings.cuh"

static_assert(CONSUMERS == 2, "the register split below is for two consumers");

// Along an axis. Under BOX_SUMS an odd phase's second tap is zero, and is neither copied nor multiplied.
DEVICE int taps_of(int phase) { return TAPS - BOX_SUMS * phase; }

DEVICE void produce(const Params& p, u32 index, PatchRing& patches, WeightRing& weights) {
  const Geometry& g = p.problem.geometry;
  const Tile tile(g, index);
  const u32 next = index + gridDim.x;
  const bool prefetches = next < p.tiles && p.problem.residual[0] != nullptr && g.scale.value == 1;
  const char* source = reinterpret_cast<const char*>(tile.weights(p.problem));
  const u32 row_bytes = taps_of(tile.phase_x) * TAP_BYTES;
  Step step(tile);
#pragma unroll 1
  for (int left = tile.steps(g); left > 0; left--, step.advance(g)) {
    patches.claim(PATCH_BYTES);
    copy_patch(p, tile, step, patches.buffer(), patches.filled());
    patches.advance();
#pragma unroll 1
    for (int tap_y = 0; tap_y < TAPS; tap_y++, source += TAP_ROW_BYTES) {
      if (tap_y >= taps_of(tile.phase_y)) continue;
      weights.claim(row_bytes);
      copy_bytes(weights.buffer(), source, row_bytes, weights.filled());
      weights.advance();
      // The last copies each ask for a row of the next tile's residual. All at once is slower than not at all.
      const int row = left * TAPS - 1 - tap_y;
      if (prefetches && row < TILE_HEIGHT) prefetch_residual(p.problem, Tile(g, next), row);
    }
  }
}

DEVICE void mend(const Geometry& g, const Tile& tile, PatchRing& landed, PatchRing& patches) {
  const int left = Step(tile).left(g, tile), top = Step(tile).top(g, tile);
#pragma unroll 1
  for (int steps = tile.steps(g); steps > 0; steps--, landed.advance(), patches.advance()) {
    landed.wait_until_filled();
    mend_border(g, patches.buffer(), left, top);
    hand_to_consumers(patches);
  }
}

DEVICE void consume(const Problem& p, const Tile& tile, PatchRing& patches, WeightRing& weights) {
  Sums fragment;
  fragment.start(p, tile);
  const Geometry& g = p.geometry;
  const int steps = tile.steps(g), rows = taps_of(tile.phase_y), columns = taps_of(tile.phase_x);
  if (rows == TAPS && columns == TAPS) multiply_within_frame(g, tile, steps, fragment, patches, weights);
  else if (rows == TAPS) multiply_within_frame<TAPS, 1>(g, tile, steps, fragment, patches, weights);
  else if (columns == TAPS) multiply_within_frame<1, TAPS>(g, tile, steps, fragment, patches, weights);
  else multiply_within_frame<1, 1>(g, tile, steps, fragment, patches, weights);
  fragment.store(p, tile);
}

extern "C" __global__ void __launch_bounds__((CONSUMERS + 1) * WARPGROUP, 1)
conv_sm90(const __grid_constant__ Params p) {
  const Geometry& g = p.problem.geometry;
  auto [landed, patches, weights] = Rings(needs_mending(g));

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
