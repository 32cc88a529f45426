// Frames -> [product][sheet][tile][channel]. A thread takes one patch. The host defines ALONG_TIME, TILE_WIDTH, THREADS,
// MAX_INPUTS and PARAMS_BYTES.
#include "winograd.cuh"

struct Params {
  const u32* input[MAX_INPUTS];  // null for a frame of zeros
  u32* transformed;
  Band band;
  u32 input_words, words;        // per pixel, before and after padding with zeros
  PaddingMode padding_mode;
};
static_assert((MAX_INPUTS - PATCH_LINES) % TILE_LINES == 0, "the last tile's frames are all in the list");
static_assert(sizeof(Params) == PARAMS_BYTES, "the host lays out Params differently");

// Further out, a reflection would read pixels that are not in the patch.
DEVICE int source_of(const Axis& axis, int position, PaddingMode mode) {
  return axis.source(min(max(position, -1), axis.input), mode);
}

extern "C" __global__ void __launch_bounds__(THREADS) winograd_input(const Params p) {
  const Band& band = p.band;
  const u32 index = blockIdx.x * THREADS + threadIdx.x, tile = index / p.words, word = index % p.words;
  if (tile >= band.tiles) return;
  const int first_line = band.first_line(tile), left = band.x.position(band.left(tile), 0);

  u32 columns[PATCH_WIDTH];
#pragma unroll
  for (int x = 0; x < PATCH_WIDTH; x++) columns[x] = source_of(band.x, left + x, p.padding_mode) * p.input_words + word;

  u32 patch[PATCH_LINES][PATCH_WIDTH];
#pragma unroll
  for (int i = 0; i < PATCH_LINES; i++) {
    const Line line(blockIdx.y, first_line + i);
    const int y = band.y.position(line.y, 0);
    const u32* frame = p.input[line.frame];
    const bool all_zeros = frame == nullptr || word >= p.input_words || band.y.is_zero(y, p.padding_mode);
    const u32* start = frame + u64(source_of(band.y, y, p.padding_mode) * band.x.input) * p.input_words;
    // Or the compiler adds this up anew for every load.
    const u32* row = reinterpret_cast<const u32*>(opaque(reinterpret_cast<i64>(start)));
#pragma unroll
    for (int x = 0; x < PATCH_WIDTH; x++) {
      const bool is_zero = all_zeros || band.x.is_zero(left + x, p.padding_mode);
      patch[i][x] = is_zero ? 0 : __ldg(row + columns[x]);
    }
  }
  const u32 sheet_words = band.tiles * p.words;
  transform<InputTransform>([&](int line, int x) { return unpack_pair<OPERANDS>(patch[line][x]); },
                            Scatter{p.transformed + blockIdx.y * sheet_words + index, gridDim.y * sheet_words});
}
