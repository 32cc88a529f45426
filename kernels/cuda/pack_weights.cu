// Puts weights in the order of packed_weights.cuh, padded with zeros.
// A block packs one GEMM column. The host defines THREADS and PARAMS_BYTES.
#include "packed_weights.cuh"

struct Params {
  const Element* weight;  // (sets * out_channels, in_channels, time, y, x)
  StoredRun* packed;
  i64 out_stride, in_stride, time_stride, y_stride, x_stride;
  u32 out_channels, in_channels, y_taps, x_taps;
  PackedLayout layout;
};
static_assert(sizeof(Params) == PARAMS_BYTES, "the host lays out Params differently");

extern "C" __global__ void __launch_bounds__(THREADS) pack_weights(const Params p) {
  const PackedLayout layout = p.layout;
  const PackedColumn column(layout, blockIdx.x);
  const Element* filter = p.weight + (column.set() * p.out_channels + column.channel()) * p.out_stride;
  const u32 in_channels = column.channel() < p.out_channels ? p.in_channels : 0, plane_taps = p.y_taps * p.x_taps;

  // Neighbouring threads take neighbouring runs and taps, which suits both of torch's memory formats.
  for (u32 index = blockIdx.y * THREADS + threadIdx.x; index < column.runs(); index += gridDim.y * THREADS) {
    const u32 run = index % layout.block_runs, rest = index / layout.block_runs;
    const u32 tap = rest % layout.taps, k_block = rest / layout.taps;
    const u32 time = tap / plane_taps, y = tap % plane_taps / p.x_taps, x = tap % plane_taps % p.x_taps;
    const u32 first = (k_block * layout.block_runs + run) * RUN;
    const Element* source = filter + time * p.time_stride + y * p.y_stride + x * p.x_stride + first * p.in_stride;
    StoredRun values;
#pragma unroll
    for (int i = 0; i < RUN; i++) values.element[i] = first + i < in_channels ? source[i * p.in_stride] : 0;

    const bool shares_patch = layout.step_taps > 1;
    const i64 place = shares_patch ? column.place(time, y, x, k_block, run) : column.place(tap, 0, 0, k_block, run);
    store_run(p.packed + place, values);
  }
}
