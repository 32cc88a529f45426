// Channel norm and SiLU in one pass, for layers too wide for the convolution's epilogue. May run in place.
// The host defines MAX_FRAMES, THREADS, PIXEL_LANES (threads per pixel) and PARAMS_BYTES.
#include "numerics.cuh"

struct Params {
  const StoredRun* input[MAX_FRAMES];
  StoredRun* output[MAX_FRAMES];
  const float *gain, *shift;
  i64 pixels;
  int runs;  // per pixel, padding included
  int silu, as_fp16;
  float epsilon;
};
static_assert(sizeof(Params) == PARAMS_BYTES, "the host lays out Params differently");

extern "C" __global__ void __launch_bounds__(THREADS) channel_norm(const Params p) {
  // From the bottom of all frames at once: the convolution wrote that last, so it is still in L2.
  const u32 turn = blockIdx.y * gridDim.x + blockIdx.x, frame = turn % gridDim.y;
  const i64 pixel = i64(gridDim.x - 1 - turn / gridDim.y) * (THREADS / PIXEL_LANES) + threadIdx.x / PIXEL_LANES;
  const StoredRun* input = p.input[frame] + pixel * p.runs;
  StoredRun* output = p.output[frame] + pixel * p.runs;
  // Lanes past the last pixel stay for the warp's shuffle, with nothing to read.
  const int runs = pixel < p.pixels ? p.runs : 0;

  float squares = 0;
#pragma unroll 4
  for (int run = threadIdx.x % PIXEL_LANES; run < runs; run += PIXEL_LANES)
    squares = sum_of_squares(unpack(load_run(input + run)), squares);
  const float inverse = inverse_length<PIXEL_LANES>(squares, p.epsilon);

  for (int run = threadIdx.x % PIXEL_LANES; run < runs; run += PIXEL_LANES) {
    const Run gain = load_constants(p.gain + run * RUN), shift = load_constants(p.shift + run * RUN);
    const Run normed = normalise(unpack(load_run(input + run)), inverse, gain, shift, p.silu);
    store_run(output + run, pack(normed, p.as_fp16));
  }
}
