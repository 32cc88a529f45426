// What Winograd's three kernels share. They turn a tile of 4x4 outputs into 6x6 independent products in fp16, or one of
// 4x6 into 6x8. A thread transforms two neighbouring channels, which are one 32-bit word.
//
// A tile is four lines of TILE_WIDTH pixels. Its lines are rows of one frame, or with ALONG_TIME one row of four frames.
// Tiles lie in sheets, which are counted along the remaining axis, and the products sum that axis's taps directly.
#pragma once

#include "axis.cuh"
#include "numerics.cuh"
#include "winograd_axis.cuh"

static_assert(ELEMENT != FP32, "a word is two channels");

constexpr int TILE_LINES = 4, PATCH_LINES = TILE_LINES + KERNEL - 1, PATCH_WIDTH = TILE_WIDTH + KERNEL - 1;

template <class Transform, class Value>
DEVICE void transform_pairs(Value value, float2 (&result)[Transform::TO]) {
  float from[2][Transform::FROM], to[2][Transform::TO];
#pragma unroll
  for (int i = 0; i < Transform::FROM; i++) from[0][i] = value(i).x, from[1][i] = value(i).y;
  Transform::apply(from[0], to[0]), Transform::apply(from[1], to[1]);
#pragma unroll
  for (int i = 0; i < Transform::TO; i++) result[i] = {to[0][i], to[1][i]};
}

// Along both axes: `value(line, x)` gives a rectangle of pairs, and `put(line, x, pair)` takes the result.
template <template <int> class Transform, class Value, class Put>
DEVICE void transform(Value value, Put put) {
  using Down = Transform<TILE_LINES>;
  using Across = Transform<TILE_WIDTH>;
  constexpr float SCALE = Down::SCALE * Across::SCALE;
  float2 columns[Across::FROM][Down::TO];
#pragma unroll
  for (int x = 0; x < Across::FROM; x++) transform_pairs<Down>([&](int i) { return value(i, x); }, columns[x]);
#pragma unroll
  for (int line = 0; line < Down::TO; line++) {
    float2 result[Across::TO];
    transform_pairs<Across>([&](int i) { return columns[i][line]; }, result);
#pragma unroll
    for (int x = 0; x < Across::TO; x++) put(line, x, float2{SCALE * result[x].x, SCALE * result[x].y});
  }
}

// For `put`: each of the products has an operand of its own, `stride` words after the last.
struct Scatter {
  u32* first;
  u32 stride;

  DEVICE void operator()(int line, int x, float2 pair) const {
    first[u64(line * PATCH_WIDTH + x) * stride] = pack_halves(pair.x, pair.y);
  }
};

struct Line {
  int frame, y;

  DEVICE Line(int sheet, int line) : frame(ALONG_TIME ? line : sheet), y(ALONG_TIME ? sheet : line) {}
};

// The same few tiles of every sheet. They are counted from left to right, and then along the lines' axis.
struct Band {
  Axis y, x;
  int lines_before, columns_before;  // by which a sheet's first tile overhangs the output
  u32 tiles_across, first_tile, tiles;

  DEVICE int first_line(u32 tile) const { return (first_tile + tile) / tiles_across * TILE_LINES - lines_before; }
  DEVICE int left(u32 tile) const { return (first_tile + tile) % tiles_across * TILE_WIDTH - columns_before; }
};
