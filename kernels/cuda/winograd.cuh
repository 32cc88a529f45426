// The transforms of Winograd F(4x4, 3x3). They turn a tile of 4x4 outputs into 6x6 independent products, in fp16.
// A thread transforms two neighbouring channels, which are one 32-bit word.
//
// A tile is four lines of four pixels. Its lines are rows of one frame, or with ALONG_TIME one row of four frames.
// Tiles lie in sheets, which are counted along the remaining axis, and the products sum that axis's taps directly.
//
// The points are 1/3, -1/3, 1, -1, 3 and -3. They amplify rounding about as little as any six do, and since 1 is among
// them, a flat tile goes through a single product and stays exactly flat.
#pragma once

#include "axis.cuh"
#include "numerics.cuh"

static_assert(ELEMENT != FP32, "a word is two channels");

constexpr int TILE = 4, KERNEL = 3, PATCH = TILE + KERNEL - 1;

// Opposite points share the terms of even and of odd powers.
DEVICE void put_opposites(float* both, float even, float odd) { both[0] = even + odd, both[1] = even - odd; }

// Each transform is along one axis. Their scales cancel, and keep all that is stored near the size of the layer's values.
struct InputTransform {
  static constexpr int TO = PATCH, FROM = PATCH;
  static constexpr float SCALE = 1.f / 128;

  DEVICE static void apply(const float (&d)[FROM], float (&v)[TO]) {
    float third[2], one[2], three[2];
#pragma unroll
    for (int odd = 0; odd < 2; odd++) {
      // In differences, so that equal inputs give exact zeros.
      const float before = d[odd] - d[odd + 2], after = d[odd + 4] - d[odd + 2];
      third[odd] = 9 * before + after, three[odd] = before + 9 * after;
      one[odd] = 9 * (before + after) - 64 * d[odd + 2];
    }
    put_opposites(v, third[0], 3 * third[1]);
    put_opposites(v + 2, one[0], one[1]);
    put_opposites(v + 4, 3 * three[0], three[1]);
  }
};

struct WeightTransform {
  static constexpr int TO = PATCH, FROM = KERNEL;
  static constexpr float SCALE = 1;

  DEVICE static void apply(const float (&g)[FROM], float (&u)[TO]) {
    constexpr float THIRD = 1.f / 3, NINTH = 1.f / 9;
    put_opposites(u, g[0] + NINTH * g[2], THIRD * g[1]);
    put_opposites(u + 2, (g[0] + g[2]) / 2, g[1] / 2);
    put_opposites(u + 4, NINTH * g[0] + g[2], THIRD * g[1]);
  }
};

struct OutputTransform {
  static constexpr int TO = TILE, FROM = PATCH;
  static constexpr float SCALE = -2;

  DEVICE static void apply(const float (&m)[FROM], float (&y)[TO]) {
    constexpr float POWERS_OF_THREE[TO] = {-0.15f, -0.45f, -1.35f, -4.05f};
    float third[2], one[2], three[2];
    put_opposites(third, m[0], m[1]), put_opposites(one, m[2], m[3]), put_opposites(three, m[4], m[5]);
#pragma unroll
    for (int i = 0; i < TO; i++)
      y[i] = one[i % 2] + POWERS_OF_THREE[TO - 1 - i] * third[i % 2] + POWERS_OF_THREE[i] * three[i % 2];
  }
};

template <class Transform, class Value>
DEVICE void transform_pairs(Value value, float2 (&result)[Transform::TO]) {
  float from[2][Transform::FROM], to[2][Transform::TO];
#pragma unroll
  for (int i = 0; i < Transform::FROM; i++) from[0][i] = value(i).x, from[1][i] = value(i).y;
  Transform::apply(from[0], to[0]), Transform::apply(from[1], to[1]);
#pragma unroll
  for (int i = 0; i < Transform::TO; i++) result[i] = {to[0][i], to[1][i]};
}

// Along both axes: `value(line, x)` gives a square of pairs, and `put(line, x, pair)` takes the result.
template <class Transform, class Value, class Put>
DEVICE void transform(Value value, Put put) {
  constexpr float SCALE = Transform::SCALE * Transform::SCALE;
  float2 columns[Transform::FROM][Transform::TO];
#pragma unroll
  for (int x = 0; x < Transform::FROM; x++) transform_pairs<Transform>([&](int i) { return value(i, x); }, columns[x]);
#pragma unroll
  for (int line = 0; line < Transform::TO; line++) {
    float2 result[Transform::TO];
    transform_pairs<Transform>([&](int i) { return columns[i][line]; }, result);
#pragma unroll
    for (int x = 0; x < Transform::TO; x++) put(line, x, float2{SCALE * result[x].x, SCALE * result[x].y});
  }
}

// For `put`: each of the products has an operand of its own, `stride` words after the last.
struct Scatter {
  u32* first;
  u32 stride;

  DEVICE void operator()(int line, int x, float2 pair) const {
    first[u64(line * PATCH + x) * stride] = pack_halves(pair.x, pair.y);
  }
};

struct Line {
  int frame, y;

  DEVICE Line(int sheet, int line) : frame(ALONG_TIME ? line : sheet), y(ALONG_TIME ? sheet : line) {}
};

// The same few tiles of every sheet. They are counted from left to right, and then along the lines' axis.
struct Band {
  Axis y, x;
  u32 first_tile, tiles;

  DEVICE int first_line(u32 tile) const { return (first_tile + tile) / ceil_div(x.output, TILE) * TILE; }
  DEVICE int left(u32 tile) const { return (first_tile + tile) % ceil_div(x.output, TILE) * TILE; }
};
