// Scales a picture and gathers each square of its pixels into one pixel's channels; see pixel_patches.py.
// A thread writes one run. The host defines THREADS and PARAMS_BYTES.
#include "axis.cuh"
#include "numerics.cuh"

struct Params {
  const float* picture;  // dense [y][x][channel]
  StoredRun* frame;
  Axis y, x;
  PaddingMode padding_mode;
  u32 channels, runs;  // per pixel: of the picture, and of the frame
  float gain, shift;
};
static_assert(sizeof(Params) == PARAMS_BYTES, "the host lays out Params differently");

extern "C" __global__ void __launch_bounds__(THREADS) pixel_patches(const Params p) {
  const u32 index = blockIdx.x * THREADS + threadIdx.x, x = index / p.runs, first = index % p.runs * RUN;
  if (x >= p.x.output) return;
  const PaddingMode mode = p.padding_mode;
  for (u32 y = blockIdx.y; y < p.y.output; y += gridDim.y) {
    u32 row = first % p.y.taps, column = first / p.y.taps % p.x.taps, channel = first / p.y.taps / p.x.taps;
    Run run;
#pragma unroll
    for (int i = 0; i < RUN; i++) {
      const int source_y = p.y.position(y, row), source_x = p.x.position(x, column);
      const bool is_zero = channel >= p.channels || p.y.is_zero(source_y, mode) || p.x.is_zero(source_x, mode);
      const i64 pixel = i64(p.y.source(source_y, mode)) * p.x.input + p.x.source(source_x, mode);
      run.value[i] = is_zero ? 0 : fmaf(__ldg(p.picture + pixel * p.channels + channel), p.gain, p.shift);
      if (++row == p.y.taps) row = 0, column++;
      if (column == p.x.taps) column = 0, channel++;
    }
    store_run(p.frame + i64(y) * p.x.output * p.runs + index, pack(run));
  }
}
