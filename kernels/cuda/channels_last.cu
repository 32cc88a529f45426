// Copies a tensor of any strides to [item][time][y][x][group][run], padding each group's channels with zeros.
// The host defines THREADS, PIXEL_LANES (threads per pixel) and PARAMS_BYTES.
#include "basics.cuh"

struct Params {
  const Element* input;
  StoredRun* output;
  i64 item_stride, channel_stride, time_stride, y_stride, x_stride;
  i64 pixels;
  u32 frames, height, width, groups, group_channels, group_runs;
};
static_assert(sizeof(Params) == PARAMS_BYTES, "the host lays out Params differently");

extern "C" __global__ void __launch_bounds__(THREADS) channels_last(const Params p) {
  const i64 pixel = i64(blockIdx.x) * (THREADS / PIXEL_LANES) + threadIdx.x / PIXEL_LANES;
  if (pixel >= p.pixels) return;
  const u64 row = u64(pixel) / p.width, frame = row / p.height;
  const Element* input = p.input + frame / p.frames * p.item_stride + frame % p.frames * p.time_stride +
                         row % p.height * p.y_stride + u64(pixel) % p.width * p.x_stride;
  const u32 runs = p.groups * p.group_runs;

#pragma unroll 4
  for (u32 run = blockIdx.y * PIXEL_LANES + threadIdx.x % PIXEL_LANES; run < runs; run += gridDim.y * PIXEL_LANES) {
    const u32 first = run % p.group_runs * RUN;
    const Element* source = input + (run / p.group_runs * p.group_channels + first) * p.channel_stride;
    StoredRun values;
#pragma unroll
    for (int i = 0; i < RUN; i++) values.element[i] = first + i < p.group_channels ? source[i * p.channel_stride] : 0;
    store_run(p.output + pixel * runs + run, values);
  }
}
