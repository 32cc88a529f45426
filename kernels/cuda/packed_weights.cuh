// The order in which a convolution kernel copies its weights to shared memory.
#pragma once

#include "basics.cuh"

struct PackedLayout {
  u32 tile_channels, channel_tiles, block_runs, k_blocks;
  u32 taps, step_taps;                                    // in the whole kernel, and in one step's weights
  u32 tap_y_place, tap_x_place, column_place, run_place;  // strides within a step's weights
  u32 swizzled;
  u32 part_columns;  // a step's weights are stored for this many columns at a time
};

// The weights of one GEMM column, counted through all the weight tiles.
struct PackedColumn {
  const PackedLayout& layout;
  u32 weight_tile, column;

  DEVICE PackedColumn(const PackedLayout& layout, u32 index)
      : layout(layout), weight_tile(index / layout.tile_channels), column(index % layout.tile_channels) {}

  // A group or a phase.
  DEVICE u32 set() const { return weight_tile / layout.channel_tiles; }

  // Gives each lane's columns a run of 8 channels; see Fragment. A tile that 32 does not divide keeps its order.
  DEVICE u32 channel() const {
    const u32 in_runs = column / 32 * 32 + column / 2 % 4 * RUN + column / 8 % 4 * 2 + column % 2;
    return weight_tile % layout.channel_tiles * layout.tile_channels + (layout.tile_channels % 32 ? column : in_runs);
  }

  DEVICE u32 runs() const { return layout.k_blocks * layout.taps * layout.block_runs; }

  // `window` counts the patches that the kernel's taps need, and (y, x) is a tap within one.
  DEVICE i64 place(u32 window, u32 y, u32 x, u32 k_block, u32 run) const {
    const u32 step_runs = layout.step_taps * layout.tile_channels * layout.block_runs;
    const i64 tile = i64(weight_tile) * layout.tile_channels * runs();
    const i64 step = tile + (i64(window) * layout.k_blocks + k_block) * step_runs;
    // Hopper's 64-byte swizzle.
    const u32 run_place = (layout.swizzled ? run ^ column / 2 % 4 : run) * layout.run_place;
    const u32 in_part = column % layout.part_columns, part = (column - in_part) * layout.step_taps * layout.block_runs;
    return step + part + in_part * layout.column_place + y * layout.tap_y_place + x * layout.tap_x_place + run_place;
  }
};
