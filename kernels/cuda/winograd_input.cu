// Frames -> [product][frame][tile][channel]. A thread takes one patch. The host defines THREADS, MAX_INPUTS and
// PARAMS_BYTES.
#include "winograd.cuh"

struct Params {
  const u32* input[MAX_INPUTS];  // null for a frame of zeros
  u32* transformed;
  Band band;
  u32 input_words, words;        // per pixel, before and after padding with zeros
  PaddingMode padding_mode;
};
static_assert(sizeof(Params) == PARAMS_BYTES, "the host lays out Params differently");

extern "C" __global__ void __launch_bounds__(THREADS) winograd_input(const Params p) {
  const Band& band = p.band;
  const u32 index = blockIdx.x * THREADS + threadIdx.x, tile = index / p.words, word = index % p.words;
  if (tile >= band.tiles) return;
  const u32* frame = p.input[blockIdx.y];
  const bool all_zeros = frame == nullptr || word >= p.input_words;
  const int top = band.y.position(band.top(tile), 0), left = band.x.position(band.left(tile), 0);

  u32 patch[PATCH][PATCH];
#pragma unroll
  for (int y = 0; y < PATCH; y++) {
    const u32* row = frame + u64(band.y.source(top + y, p.padding_mode) * band.x.input) * p.input_words + word;
#pragma unroll
    for (int x = 0; x < PATCH; x++) {
      const bool is_zero = band.y.is_zero(top + y, p.padding_mode) || band.x.is_zero(left + x, p.padding_mode);
      patch[y][x] = all_zeros || is_zero ? 0 : __ldg(row + band.x.source(left + x, p.padding_mode) * p.input_words);
    }
  }
  const u32 frame_words = band.tiles * p.words;
  transform<InputTransform>([&](int y, int x) { return unpack_pair(patch[y][x]); },
                            Scatter{p.transformed + blockIdx.y * frame_words + index, gridDim.y * frame_words});
}
