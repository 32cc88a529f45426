// What every convolution kernel is given, and how it is cut into tiles.
//
// A tile is TILE_HEIGHT x TILE_WIDTH output pixels of one frame by TILE_CHANNELS channels. Its sum goes in steps. Each
// step loads one patch of input, BLOCK_K channels deep and with its halo, and takes TAPS x TAPS spatial taps from it.
//
// The host defines:
//   TAPS    3 for a 3x3 kernel with no stride or dilation
//           2 for the four phases of a 3x3 kernel after 2x nearest upsampling
//           1 for any other kernel, each of whose taps is a window with a patch of its own
//   STORAGE one of Storage
//   WITH_FP16_NORMED, or 0 to ignore `fp16_normed`
//   ROW_PAIRS as 1 for row_pairs.cuh, or as 0
//   FRAME_PAIRS as 1 for conv_frame_pairs.cu, or as 0
//   WITH_SHIFT, or 0 to take the norm's shift for zero
//   TILE_WIDTH, TILE_HEIGHT, TILE_CHANNELS, BLOCK_K, MAX_INPUTS, MAX_OUTPUTS, PARAMS_BYTES
#pragma once

#include "axis.cuh"
#include "divisor.cuh"

constexpr bool UPSAMPLE = TAPS == 2;
constexpr int PATCH_WIDTH = TILE_WIDTH + TAPS - 1, PATCH_HEIGHT = TILE_HEIGHT + TAPS - 1;

enum Storage : int {
  AS_RUNS,      // channels-last and aligned; the only kind that takes a residual or a norm
  AS_ELEMENTS,  // at any strides
  AS_FLOATS,    // at any strides, in fp32
};

struct Geometry {
  i64 item_stride, frame_stride, channel_stride;  // of the output, in elements
  int pixel_stride;
  Axis time, y, x;
  int groups;
  Divisor frame_split, scale;  // a position gives a square of side `scale` in each of `frame_split` frames: its phases
  Divisor weight_tiles, output_frames, tiles_x, tiles_y;
  Divisor channel_tiles;  // per group, as the next three are
  int in_runs, k_blocks, out_channels;
  int listed;         // 1 if each frame has its own address, 0 if all follow the first
  PaddingMode padding_mode, time_padding_mode;
  int silu, fp16_normed;
  float epsilon;
  int odd_start;      // 1 if the output starts with the second of a pair of rows or frames, so tiles start before it

  DEVICE int windows_x() const { return TAPS == 1 ? x.taps : 1; }
  DEVICE int windows_y() const { return TAPS == 1 ? y.taps : 1; }
  DEVICE int steps_per_time_tap() const { return windows_y() * windows_x() * k_blocks; }
};

struct Problem {
  Geometry geometry;
  const Element* residual[MAX_OUTPUTS];  // null where absent, as are `raw` and `normed`
  void* raw[MAX_OUTPUTS];
  Element* normed[MAX_OUTPUTS];
  const StoredRun* weights;              // [weight tile][time tap][window y][window x][k block][a step's weights]
  const float* bias;                     // [weight tile][channel]
  const float* affine;                   // gains, then shifts
};

constexpr int TAP_ROWS = TAPS + ROW_PAIRS;
constexpr int BLOCK_RUNS = BLOCK_K / RUN, STEP_WEIGHT_RUNS = TAP_ROWS * TAPS * TILE_CHANNELS * BLOCK_RUNS;

struct Tile {
  int x, y, frame, item;
  int weight_tile;        // group, phase and channel tile as one index
  int group, channel;     // the first output channel, within the group
  int phase_x, phase_y;
  int output_frame;
  int first_time_tap, time_taps;  // the others would read only zeros

  // Tiles that read the same pixels get neighbouring indices, so they run together and share L2.
  DEVICE Tile(const Geometry& g, u32 index) {
    const auto take = [&index](const Divisor& count) {
      const u32 rest = count.quotient(index), digit = index - rest * count.value;
      index = rest;
      return digit;
    };
    weight_tile = take(g.weight_tiles);
    frame = take(g.output_frames);
    if (FRAME_PAIRS) frame = 2 * frame - g.odd_start;
    x = take(g.tiles_x) * TILE_WIDTH;
    y = take(g.tiles_y) * TILE_HEIGHT - (ROW_PAIRS ? g.odd_start : 0);
    item = index;

    index = weight_tile;
    channel = take(g.channel_tiles) * TILE_CHANNELS;
    phase_x = take(g.scale);
    phase_y = take(g.scale);
    output_frame = frame * g.frame_split.value + take(g.frame_split);
    group = index;

    first_time_tap = 0, time_taps = g.time.taps;
    // One tap always stays, since the kernels take at least one step.
    while (time_taps > 1 && reads_zeros(g, first_time_tap)) first_time_tap++, time_taps--;
    while (time_taps > 1 && reads_zeros(g, first_time_tap + time_taps - 1)) time_taps--;
  }

  DEVICE bool reads_zeros(const Geometry& g, int time_tap) const {
    return g.time.is_zero(g.time.position(frame, time_tap), g.time_padding_mode);
  }

  DEVICE int steps(const Geometry& g) const { return time_taps * g.steps_per_time_tap(); }

  DEVICE const StoredRun* weights(const Problem& p) const {
    const Geometry& g = p.geometry;
    return p.weights + (i64(weight_tile) * g.time.taps + first_time_tap) * g.steps_per_time_tap() * STEP_WEIGHT_RUNS;
  }

  DEVICE int output_slot(const Geometry& g) const { return g.listed ? output_frame : 0; }

  // Where a pixel's channels of this group start, from the address in `output_slot`.
  DEVICE i64 output_offset(const Geometry& g, int pixel_x, int pixel_y) const {
    const int scale = g.scale.value;
    const i64 pixel = i64(pixel_y * scale + phase_y) * (g.x.output * scale) + pixel_x * scale + phase_x;
    return item * g.item_stride + output_frame * g.frame_stride + pixel * g.pixel_stride +
           group * g.out_channels * g.channel_stride;
  }
};

// Walks a tile's steps in the order of the packed weights.
struct Step {
  int time_tap, window_y = 0, window_x = 0, k_block = 0;

  DEVICE explicit Step(const Tile& tile) : time_tap(tile.first_time_tap) {}

  DEVICE void advance(const Geometry& g) {
    if (++k_block < g.k_blocks) return;
    k_block = 0;
    if (++window_x < g.windows_x()) return;
    window_x = 0;
    if (++window_y < g.windows_y()) return;
    window_y = 0;
    time_tap++;
  }

  // The patch's corner in the input, where padding has positions below zero and past the end.
  DEVICE int left(const Geometry& g, const Tile& tile) const {
    return g.x.position(tile.x, window_x) + UPSAMPLE * tile.phase_x;
  }
  DEVICE int top(const Geometry& g, const Tile& tile) const {
    return g.y.position(tile.y, window_y) + UPSAMPLE * tile.phase_y;
  }

  DEVICE int source_frame(const Geometry& g, const Tile& tile) const {
    return tile.item * g.time.input + g.time.source(g.time.position(tile.frame, time_tap), g.time_padding_mode);
  }
};
