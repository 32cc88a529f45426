// Puts weights in the order in which a convolution kernel copies them to shared memory, padded with zeros.
// A block packs one GEMM column. The host defines THREADS and PARAMS_BYTES.
#include "basics.cuh"

struct Params {
  const Element* weight;  // (sets * out_channels, in_channels, time, y, x); a set is a group or a phase
  StoredRun* packed;
  i64 out_stride, in_stride, time_stride, y_stride, x_stride;
  u32 out_channels, in_channels, time_taps, y_taps, x_taps;
  u32 tile_channels, channel_tiles, block_runs, k_blocks;
  u32 patch_taps;                                             // the convolution's TAPS
  u32 tap_y_place, tap_x_place, column_place, run_place;      // strides within a step's weights
  u32 swizzled;
};
static_assert(sizeof(Params) == PARAMS_BYTES, "the host lays out Params differently");

// Gives each lane's columns a run of 8 channels; see Fragment. The 8-channel tile keeps the natural order.
DEVICE u32 channel_of(u32 column, u32 tile_channels) {
  return tile_channels < 32 ? column : column / 32 * 32 + column / 2 % 4 * RUN + column / 8 % 4 * 2 + column % 2;
}

extern "C" __global__ void __launch_bounds__(THREADS) pack_weights(const Params p) {
  const u32 weight_tile = blockIdx.x / p.tile_channels, column = blockIdx.x % p.tile_channels;
  const u32 channel = weight_tile % p.channel_tiles * p.tile_channels + channel_of(column, p.tile_channels);
  const Element* filter = p.weight + (weight_tile / p.channel_tiles * p.out_channels + channel) * p.out_stride;
  const u32 in_channels = channel < p.out_channels ? p.in_channels : 0;
  const u32 plane_taps = p.y_taps * p.x_taps, taps = p.time_taps * plane_taps;
  const u32 step_taps = p.patch_taps * p.patch_taps, step_runs = step_taps * p.tile_channels * p.block_runs;
  const u32 runs = p.k_blocks * taps * p.block_runs;
  StoredRun* packed = p.packed + i64(weight_tile) * p.tile_channels * runs + column * p.column_place;

  // Neighbouring threads take neighbouring runs and taps, which suits both of torch's memory formats.
  for (u32 index = blockIdx.y * THREADS + threadIdx.x; index < runs; index += gridDim.y * THREADS) {
    const u32 run = index % p.block_runs, tap = index / p.block_runs % taps, k_block = index / p.block_runs / taps;
    const u32 time = tap / plane_taps, y = tap % plane_taps / p.x_taps, x = tap % plane_taps % p.x_taps;
    const u32 first = (k_block * p.block_runs + run) * RUN;
    const Element* source = filter + time * p.time_stride + y * p.y_stride + x * p.x_stride + first * p.in_stride;
    StoredRun values;
#pragma unroll
    for (int i = 0; i < RUN; i++) values.element[i] = first + i < in_channels ? source[i * p.in_stride] : 0;

    const bool shares_patch = p.patch_taps > 1;
    const i64 step = i64(shares_patch ? time : tap) * p.k_blocks + k_block;
    const u32 tap_place = shares_patch ? y * p.tap_y_place + x * p.tap_x_place : 0;
    // Hopper's 64-byte swizzle.
    const u32 place = p.swizzled ? run ^ column / 2 % 4 : run;
    store_run(packed + step * step_runs + tap_place + place * p.run_place, values);
  }
}
