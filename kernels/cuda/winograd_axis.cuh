// Winograd's transforms along one axis, for 4 or 6 outputs of three taps.
//
// The points are 1/3, 1, 3 and their negatives for four outputs. For six they are 1/2, 1, 2, their negatives, 0 and
// infinity. They amplify rounding about as little as any do, and since 1 is among them, a flat tile goes through a
// single product and stays exactly flat. The scales cancel, and keep all that is stored near the layer's own values.
#pragma once

#include "basics.cuh"

constexpr int KERNEL = 3;

template <int OUTPUTS>
struct InputTransform;
template <int OUTPUTS>
struct WeightTransform;
template <int OUTPUTS>
struct OutputTransform;

// Opposite points share the terms of even and of odd powers.
DEVICE void put_opposites(float* both, float even, float odd) { both[0] = even + odd, both[1] = even - odd; }

template <>
struct InputTransform<4> {
  static constexpr int TO = 6, FROM = 6;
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

template <>
struct WeightTransform<4> {
  static constexpr int TO = 6, FROM = KERNEL;
  static constexpr float SCALE = 1;

  DEVICE static void apply(const float (&g)[FROM], float (&u)[TO]) {
    constexpr float THIRD = 1.f / 3, NINTH = 1.f / 9;
    put_opposites(u, g[0] + NINTH * g[2], THIRD * g[1]);
    put_opposites(u + 2, (g[0] + g[2]) / 2, g[1] / 2);
    put_opposites(u + 4, NINTH * g[0] + g[2], THIRD * g[1]);
  }
};

template <>
struct OutputTransform<4> {
  static constexpr int TO = 4, FROM = 6;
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

template <>
struct InputTransform<6> {
  static constexpr int TO = 8, FROM = 8;
  static constexpr float SCALE = 1.f / 8;

  DEVICE static void apply(const float (&d)[FROM], float (&v)[TO]) {
    float half[2], one[2], two[2];
#pragma unroll
    for (int odd = 0; odd < 2; odd++) {
      const float middle = d[4 - odd], before = d[2 - odd] - middle, after = d[6 - odd] - middle;
      half[odd] = 4 * before + after, two[odd] = before + 4 * after;
      one[odd] = before + after - 2.25f * middle;
      v[7 * odd] = odd ? d[7] - d[1] - 5.25f * after : d[0] - d[6] - 5.25f * before;
    }
    put_opposites(v + 1, half[0], half[1] / 2);
    put_opposites(v + 3, one[0], one[1]);
    put_opposites(v + 5, two[0] / 2, two[1]);
  }
};

template <>
struct WeightTransform<6> {
  static constexpr int TO = 8, FROM = KERNEL;
  static constexpr float SCALE = 1;

  DEVICE static void apply(const float (&g)[FROM], float (&u)[TO]) {
    u[0] = g[0], u[7] = g[2];
    put_opposites(u + 1, g[0] + g[2] / 4, g[1] / 2);
    put_opposites(u + 3, (g[0] + g[2]) / 2, g[1] / 2);
    put_opposites(u + 5, g[0] / 4 + g[2], g[1] / 2);
  }
};

template <>
struct OutputTransform<6> {
  static constexpr int TO = 6, FROM = 8;
  static constexpr float SCALE = -32.f / 9;

  DEVICE static void apply(const float (&m)[FROM], float (&y)[TO]) {
    constexpr float POWERS_OF_TWO[TO] = {-0.05f, -0.1f, -0.2f, -0.4f, -0.8f, -1.6f};
    float half[2], one[2], two[2];
    put_opposites(half, m[1], m[2]), put_opposites(one, m[3], m[4]), put_opposites(two, m[5], m[6]);
#pragma unroll
    for (int i = 0; i < TO; i++)
      y[i] = one[i % 2] + POWERS_OF_TWO[TO - 1 - i] * half[i % 2] + POWERS_OF_TWO[i] * two[i % 2];
    y[0] -= 2.25f * m[0], y[5] -= 2.25f * m[7];
  }
};
