// Channel norm and SiLU in one pass, for layers too wide for the convolution's epilogue. May run in place.
// The host defines MAX_FRAMES, THREADS, PIXEL_LANES (threads to a pixel) and PARAMS_BYTES.
#include "numerics.cuh"

struct Params {
  const uint4* input[MAX_FRAMES];
  uint4* output[MAX_FRAMES];
  const float* gain;
  i64 pixels;
  int runs;  // to a pixel, padding included
  int silu;
};
static_assert(sizeof(Params) == PARAMS_BYTES, "the host lays out Params differently");

extern "C" __global__ void __launch_bounds__(THREADS) channel_norm(const __grid_constant__ Params p) {
  const i64 pixel = i64(blockIdx.x) * (THREADS / PIXEL_LANES) + threadIdx.x / PIXEL_LANES;
  const uint4* input = p.input[blockIdx.y] + pixel * p.runs;
  uint4* output = p.output[blockIdx.y] + pixel * p.runs;
  // Lanes past the last pixel stay for the warp's shuffle, with nothing to read.
  const int runs = pixel < p.pixels ? p.runs : 0;

  float squares = 0;
#pragma unroll 4
  for (int run = threadIdx.x % PIXEL_LANES; run < runs; run += PIXEL_LANES) squares = sum_of_squares(unpack(input[run]), squares);
  const float inverse = inverse_length<PIXEL_LANES>(squares);

  for (int run = threadIdx.x % PIXEL_LANES; run < runs; run += PIXEL_LANES)
    output[run] = pack(normalise(unpack(input[run]), inverse, load_constants(p.gain + run * RUN), p.silu));
}
