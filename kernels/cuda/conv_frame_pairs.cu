// Hopper's convolution by Winograd F(2,3) along time: two frames from four 3x3 convolutions, where direct takes six.
//
// With input frames d0..d3 and time taps g0..g2, the four terms and the two output frames are
//   m0 = (d0 - d2) * g0    m1 = (d2 + d1) * (g0 + g1 + g2) / 2    first  = m1 + m2 + m0
//   m3 = (d3 - d1) * g2    m2 = (d2 - d1) * (g0 - g1 + g2) / 2    second = m1 - m2 + m3
// So each frame reads only its own three inputs, and has the same bits when it is computed without its partner.
//
// A step's two patches land side by side. Two warps combine them into the first, which the consumers then multiply.
#include "conv_rings.cuh"

static_assert(TAPS == 3 && STORAGE == AS_RUNS && (CONSUMERS == 2 || CONSUMERS == 3), "no other kind is worth pairing");

constexpr int TERMS = 4, COMBINERS = 64;

struct Pair {
  Tile first;
  bool has_first, has_second, has_shared_terms;

  DEVICE Pair(const Geometry& g, u32 index) : first(g, index) {
    has_first = first.frame >= 0, has_second = first.frame + 1 < g.time.output;
    has_shared_terms = !first.reads_zeros(g, 1) || !first.reads_zeros(g, 2);
  }

  DEVICE Tile second(const Geometry& g) const {
    Tile tile = first;
    tile.frame++, tile.output_frame += g.frame_split.value;
    return tile;
  }

  // In the order of `consume`.
  template <class Work>
  DEVICE void for_each_term(Work work) const {
#pragma unroll 1
    for (int turn = 0; turn < TERMS; turn++) {
      const int term = turn == 3 ? 3 : (turn + 1) % 3;
      if (term == 0 ? has_first : term == 3 ? has_second : has_shared_terms) work(term);
    }
  }
};

DEVICE void produce_weights(const Problem& p, const Pair& pair, WeightRing& weights) {
  const Geometry& g = p.geometry;
  const int copies = g.k_blocks * TAPS;
  int residual_row = p.residual[0] != nullptr && g.scale.value == 1 ? 0 : TILE_HEIGHT;
  pair.for_each_term([&](int term) {
    const char* source = reinterpret_cast<const char*>(p.weights) +
                         (i64(pair.first.weight_tile) * TERMS + term) * copies * TAP_ROW_BYTES;
#pragma unroll 1
    for (int left = copies; left > 0; left--, source += TAP_ROW_BYTES, residual_row++) {
      weights.claim(TAP_ROW_BYTES);
      copy_bytes(weights.buffer(), source, TAP_ROW_BYTES, weights.filled());
      weights.advance();
      if (residual_row >= TILE_HEIGHT) continue;
      if (pair.has_first) prefetch_residual(p, pair.first, residual_row);
      if (pair.has_second) prefetch_residual(p, pair.second(g), residual_row);
    }
  });
}

DEVICE void produce_patches(const Params& p, const Pair& pair, PatchRing& landed) {
  pair.for_each_term([&](int term) {
    Step step(pair.first);
#pragma unroll 1
    for (; step.k_block < p.problem.geometry.k_blocks; step.k_block++, landed.advance()) {
      landed.claim(2 * PATCH_BYTES);
      step.time_tap = term == 1 ? 2 : term;
      copy_patch(p, pair.first, step, landed.buffer(), landed.filled());
      step.time_tap = term == 0 ? 2 : 1;
      copy_patch(p, pair.first, step, landed.buffer() + PATCH_ROOM, landed.filled());
    }
  });
}

// Both patches have the same swizzle, so it does not matter here.
template <int SIGN>
DEVICE void combine_patches(u32 patch) {
  constexpr int AHEAD = CONSUMERS == 2 ? 3 : 2, ROUNDS = PATCH_ROOM / sizeof(uint4) / COMBINERS;
  uint4* const own = static_cast<uint4*>(__cvta_shared_to_generic(patch)) + threadIdx.x % COMBINERS;
#pragma unroll
  for (int round = 0; round < ROUNDS; round += AHEAD) {
    uint4 a[AHEAD], b[AHEAD];
#pragma unroll
    for (int i = 0; i < AHEAD && round + i < ROUNDS; i++)
      a[i] = own[(round + i) * COMBINERS], b[i] = own[(ROUNDS + round + i) * COMBINERS];
#pragma unroll
    for (int i = 0; i < AHEAD && round + i < ROUNDS; i++)
      own[(round + i) * COMBINERS] = add_operands<SIGN>(a[i], b[i]);
  }
}

DEVICE void combine(const Geometry& g, const Pair& pair, PatchRing& landed, PatchRing& patches) {
  const int left = Step(pair.first).left(g, pair.first), top = Step(pair.first).top(g, pair.first);
  pair.for_each_term([&](int term) {
#pragma unroll 1
    for (int steps = g.k_blocks; steps > 0; steps--, landed.advance(), patches.advance()) {
      landed.wait_until_filled();
      if (term == 1) combine_patches<1>(patches.buffer());
      else combine_patches<-1>(patches.buffer());
      publish_to_async_units();
      sync_threads_among<COMBINERS>();
      if (warp_in_warpgroup() % 2) continue;
      if (needs_mending(g)) mend_border(g, patches.buffer(), left, top);
      hand_to_consumers(patches);
    }
  });
}

DEVICE void consume(const Problem& p, const Pair& pair, PatchRing& patches, WeightRing& weights) {
  const Geometry& g = p.geometry;
  const auto add_term = [&](Sums& sums) { multiply_within_frame(g, pair.first, g.k_blocks, sums, patches, weights); };
  // Both frames get their bias through m1.
  Sums first, second = {};
  first.start_from_bias(p, pair.first);
  pin(first), pin(second);  // Or the compiler keeps a copy for the path around the shared terms, and spills.
  if (pair.has_shared_terms) add_term(first), add_term(second);
#pragma unroll
  for (int pixel = 0; pixel < SquarePixels::COUNT; pixel++)
#pragma unroll
    for (int i = 0; i < Sums::CHANNELS; i++) {
      // This way needs no spare register.
      first.sum(pixel, i) += second.sum(pixel, i);
      second.sum(pixel, i) = fmaf(-2, second.sum(pixel, i), first.sum(pixel, i));
    }
  const bool has_residual = p.residual[0] != nullptr;
  if (has_residual && pair.has_first) first.add_residual(p, pair.first);
  if (has_residual && pair.has_second) second.add_residual(p, pair.second(g));
  if (pair.has_first) add_term(first), first.store(p, pair.first);
  if (pair.has_second) add_term(second), second.store(p, pair.second(g));
}

extern "C" __global__ void __launch_bounds__((CONSUMERS + 1) * WARPGROUP, 1)
conv_sm90_frame_pairs(const __grid_constant__ Params p) {
  const Geometry& g = p.problem.geometry;
  auto [landed, patches, weights] = Rings(true);

  if (warpgroup_index() == CONSUMERS) {
    shrink_registers_to<CONSUMERS == 2 ? 40 : 32>();
    const int warp = warp_in_warpgroup();
    if (warp >= 2) {
      for (u32 index = blockIdx.x; index < p.tiles; index += gridDim.x) combine(g, Pair(g, index), landed, patches);
    } else if (warp == 0) {
      if (threadIdx.x % 32 == 0)
        for (u32 index = blockIdx.x; index < p.tiles; index += gridDim.x) produce_patches(p, Pair(g, index), landed);
    } else if (threadIdx.x % 32 == 0) {
      for (u32 index = blockIdx.x; index < p.tiles; index += gridDim.x)
        produce_weights(p.problem, Pair(g, index), weights);
    }
  } else {
    grow_registers_to<CONSUMERS == 2 ? 232 : 160>();
    for (u32 index = blockIdx.x; index < p.tiles; index += gridDim.x)
      consume(p.problem, Pair(g, index), patches, weights);
  }
}
