// [product][sheet][tile][phase][channel] -> frames, with the bias, residual, norm and SiLU of the direct kernel.
// A block takes all the channels of one tile and phase. The host defines ALONG_TIME, TILE_WIDTH, MAX_THREADS,
// MAX_OUTPUTS, SHARED_BYTES and PARAMS_BYTES.
#include "winograd.cuh"

struct Params {
  u32* residual[MAX_OUTPUTS];        // null where absent, as are `raw` and `normed`
  u32* raw[MAX_OUTPUTS];
  u32* normed[MAX_OUTPUTS];
  const u32* products;
  const float2 *bias, *affine;       // [phase][channel], and gains then shifts
  Band band;
  u32 words, constant_words;         // per pixel, and per row of constants
  u32 frame_split, scale;
  int lines, silu, fp16_normed;
  float epsilon;
};
static_assert(sizeof(Params) == PARAMS_BYTES, "the host lays out Params differently");

constexpr int PIXELS = TILE_LINES * TILE_WIDTH, PRODUCTS = PATCH_LINES * PATCH_WIDTH;
constexpr int SUMS = PIXELS <= 16 ? 16 : 32;
static_assert(SHARED_BYTES == MAX_THREADS * sizeof(float), "a sum for each thread");
extern __shared__ float4 shared[];

// Lane i gets the warp's sum of values[i % SUMS]. At each distance, two lanes trade half of what they have left.
DEVICE float sum_across_warp(float (&values)[SUMS]) {
#pragma unroll
  for (int distance = SUMS / 2; distance > 0; distance /= 2) {
    const bool upper = threadIdx.x & distance;
#pragma unroll
    for (int i = 0; i < SUMS / 2; i++) {
      if (i >= distance) continue;
      const float kept = upper ? values[i + distance] : values[i], given = upper ? values[i] : values[i + distance];
      values[i] = kept + __shfl_xor_sync(~0u, given, distance);
    }
  }
  return SUMS == 32 ? values[0] : values[0] + __shfl_xor_sync(~0u, values[0], SUMS);
}

// Lane i gets that of pixel i % SUMS.
DEVICE float inverse_lengths(const float2 (&sums)[PIXELS], bool has_channels, int warps, float epsilon) {
  float squares[SUMS] = {};
#pragma unroll
  for (int i = 0; i < PIXELS; i++) squares[i] = has_channels ? fmaf(sums[i].x, sums[i].x, sums[i].y * sums[i].y) : 0;
  float* by_thread = reinterpret_cast<float*>(shared);
  by_thread[threadIdx.x] = sum_across_warp(squares);
  __syncthreads();
  float total = 0;
  for (int warp = 0; warp < warps; warp++) total += by_thread[warp * 32 + threadIdx.x % 32];
  return inverse_length<1>(total, epsilon);
}

extern "C" __global__ void __launch_bounds__(MAX_THREADS) winograd_output(const Params p) {
  const Band& band = p.band;
  const u32 square = p.scale * p.scale, phases = p.frame_split * square;
  const u32 tile = blockIdx.x / phases, phase = blockIdx.x % phases;
  // Threads past the last channel stay for the shuffles.
  const bool has_channels = threadIdx.x < p.words;
  const u32 word = min(threadIdx.x, p.words - 1);

  const u32* first = p.products + (blockIdx.y * gridDim.x + blockIdx.x) * p.words + word;
  const u32 stride = gridDim.y * gridDim.x * p.words;
  u32 products[PRODUCTS];
#pragma unroll
  for (int i = 0; i < PRODUCTS; i++) products[i] = __ldg(first + u64(i) * stride);

  const int first_line = band.first_line(tile), left = band.left(tile), width = band.x.output * p.scale;
  const u32 lines = has_channels ? p.lines : 0, columns = band.x.output;
  const Line corner(blockIdx.y, first_line);
  const int scale = p.scale, place_in_square = phase % square;
  const int first_y = corner.y * scale + place_in_square / scale, first_x = left * scale + place_in_square % scale;
  const i64 origin = (i64(first_y) * width + first_x) * p.words + word;
  const u32 column_stride = p.scale * p.words, row_stride = column_stride * width;
  const u32 first_frame = corner.frame * p.frame_split + phase / square;
  const auto holds = [&](int pixel) {
    return u32(first_line + pixel / TILE_WIDTH) < lines && u32(left + pixel % TILE_WIDTH) < columns;
  };
  const auto place = [&](u32* const* frames, int pixel) {
    const Line line(0, pixel / TILE_WIDTH);
    const u32 offset = line.y * row_stride + pixel % TILE_WIDTH * column_stride;
    return frames[first_frame + line.frame * p.frame_split] + origin + offset;
  };

  u32 added[PIXELS];
#pragma unroll
  for (int i = 0; i < PIXELS; i++) {
    const u32* residual = place(p.residual, i);
    added[i] = p.residual[0] && holds(i) ? *residual : 0;
  }

  const float2 bias = __ldg(p.bias + phase * p.constant_words + word);
  float2 sums[PIXELS];
  transform<OutputTransform>([&](int line, int x) { return halves_to_floats(products[line * PATCH_WIDTH + x]); },
                             [&](int line, int x, float2 sum) {
                               const float2 own = unpack_pair(added[line * TILE_WIDTH + x]);
                               sums[line * TILE_WIDTH + x] = {sum.x + bias.x + own.x, sum.y + bias.y + own.y};
                             });

  if (p.raw[0]) {
#pragma unroll
    for (int i = 0; i < PIXELS; i++) {
      u32* raw = place(p.raw, i);
      if (holds(i)) *raw = pack_pair(sums[i].x, sums[i].y);
    }
  }
  if (p.normed[0]) {
    const float2 gain = __ldg(p.affine + word), shift = __ldg(p.affine + p.constant_words + word);
    const float inverses = inverse_lengths(sums, has_channels, ceil_div(p.words, 32), p.epsilon);
#pragma unroll
    for (int i = 0; i < PIXELS; i++) {
      const float inverse = __shfl_sync(~0u, inverses, i);
      const float x = normalise(sums[i].x, inverse, gain.x, shift.x, p.silu);
      const float y = normalise(sums[i].y, inverse, gain.y, shift.y, p.silu);
      const u32 pair = p.fp16_normed ? pack_halves(x, y) : pack_pair(x, y);
      u32* normed = place(p.normed, i);
      if (holds(i)) *normed = pair;
    }
  }
}
