// The transforms of Winograd F(4x4, 3x3). They turn a tile of 4x4 outputs into 6x6 independent products, in fp16.
// A thread transforms two neighbouring channels, which are one 32-bit word.
//
// The points are 0, 1, -1, 1/2, -2 and infinity. They amplify rounding less than the usual +-2 do, and since 1 is among
// them, a flat tile goes through a single product and stays exactly flat.
#pragma once

#include "axis.cuh"
#include "numerics.cuh"

static_assert(ELEMENT != FP32, "a word is two channels");

constexpr int TILE = 4, KERNEL = 3, PATCH = TILE + KERNEL - 1;

// Transformed inputs are scaled down by this along each axis, and outputs up again, to keep them within fp16's range.
constexpr float HEADROOM = 4;

struct InputTransform {
  static constexpr int TO = PATCH, FROM = PATCH;
  DEVICE static float at(int to, int from) {
    constexpr float MATRIX[TO][FROM] = {{1, -1.5f, -2, 1.5f, 1, 0}, {0, -1, 0.5f, 2.5f, 1, 0},
                                        {0, 1, -2.5f, 0.5f, 1, 0},  {0, -2, -1, 2, 1, 0},
                                        {0, 0.5f, -1, -0.5f, 1, 0}, {0, 1, -1.5f, -2, 1.5f, 1}};
    return MATRIX[to][from] / HEADROOM;
  }
};

struct WeightTransform {
  static constexpr int TO = PATCH, FROM = KERNEL;
  DEVICE static float at(int to, int from) {
    constexpr float FIFTEENTHS[TO][FROM] = {{15, 0, 0}, {5, 5, 5}, {-5, 5, -5}, {-16, -8, -4}, {1, -2, 4}, {0, 0, 15}};
    return FIFTEENTHS[to][from] / 15;
  }
};

struct OutputTransform {
  static constexpr int TO = TILE, FROM = PATCH;
  DEVICE static float at(int to, int from) {
    constexpr float MATRIX[TO][FROM] = {
        {1, 1, 1, 1, 1, 0}, {0, 1, -1, 0.5f, -2, 0}, {0, 1, 1, 0.25f, 4, 0}, {0, 1, -1, 0.125f, -8, 1}};
    return MATRIX[to][from] * HEADROOM;
  }
};

template <class Transform, class Value>
DEVICE float2 combine(int to, Value value) {
  float2 sum = {0, 0};
#pragma unroll
  for (int from = 0; from < Transform::FROM; from++) {
    const float factor = Transform::at(to, from);
    if (factor != 0) sum = {fmaf(factor, value(from).x, sum.x), fmaf(factor, value(from).y, sum.y)};
  }
  return sum;
}

// Along both axes: `value(y, x)` gives a square of pairs, and `put(y, x, pair)` takes the result.
template <class Transform, class Value, class Put>
DEVICE void transform(Value value, Put put) {
  float2 rows[Transform::TO][Transform::FROM];
#pragma unroll
  for (int x = 0; x < Transform::FROM; x++)
#pragma unroll
    for (int y = 0; y < Transform::TO; y++) rows[y][x] = combine<Transform>(y, [&](int i) { return value(i, x); });
#pragma unroll
  for (int y = 0; y < Transform::TO; y++)
#pragma unroll
    for (int x = 0; x < Transform::TO; x++) put(y, x, combine<Transform>(x, [&](int i) { return rows[y][i]; }));
}

// For `put`: each of the products has an operand of its own, `stride` words after the last.
struct Scatter {
  u32* first;
  u32 stride;

  DEVICE void operator()(int y, int x, float2 pair) const {
    first[u64(y * PATCH + x) * stride] = pack_halves(pair.x, pair.y);
  }
};

// Some of a frame's tiles, which are counted row by row.
struct Band {
  Axis y, x;
  u32 first_tile, tiles;

  DEVICE int top(u32 tile) const { return (first_tile + tile) / ceil_div(x.output, TILE) * TILE; }
  DEVICE int left(u32 tile) const { return (first_tile + tile) % ceil_div(x.output, TILE) * TILE; }
};
