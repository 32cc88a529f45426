// Weights as packed for the direct kernel -> [product][phase][output channel][slab][input channel], with a slab for
// each tap across sheets. A block takes one filter. The host defines ALONG_TIME, TILE_WIDTH, THREADS and PARAMS_BYTES.
#include "packed_weights.cuh"
#include "winograd.cuh"

struct Params {
  const u32* packed;
  u32* transformed;
  PackedLayout layout;
  u32 phases, out_channels, words;  // the last two with their padding
  u32 first_slab, slabs;
};
static_assert(sizeof(Params) == PARAMS_BYTES, "the host lays out Params differently");

extern "C" __global__ void __launch_bounds__(THREADS) winograd_weights(const Params p) {
  constexpr u32 RUN_WORDS = RUN / 2;
  const PackedLayout layout = p.layout;
  const PackedColumn column(layout, blockIdx.x);
  if (column.channel() >= p.out_channels) return;
  const u32 filter_words = p.slabs * p.words;
  u32* filter = p.transformed + (column.set() * p.out_channels + column.channel()) * filter_words;

  for (u32 index = threadIdx.x; index < filter_words; index += THREADS) {
    const u32 slab = p.first_slab + index / p.words, run = index % p.words / RUN_WORDS;
    const u32 k_block = run / layout.block_runs;
    u32 taps[KERNEL][KERNEL];
#pragma unroll
    for (int i = 0; i < KERNEL; i++)
#pragma unroll
      for (int x = 0; x < KERNEL; x++) {
        const Line tap(slab, i);
        const i64 place = column.place(tap.frame, tap.y, x, k_block, run % layout.block_runs);
        taps[i][x] = k_block < layout.k_blocks ? __ldg(p.packed + place * RUN_WORDS + index % RUN_WORDS) : 0;
      }
    transform<WeightTransform>([&](int line, int x) { return unpack_pair<OPERANDS>(taps[line][x]); },
                               Scatter{filter + index, p.phases * p.out_channels * filter_words});
  }
}
