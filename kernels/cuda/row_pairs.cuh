// Winograd F(2,3) down the rows: two rows of output from four products, where the direct way takes six.
//
//   product   input rows   row of taps, as packed   goes into
//      0       d0 - d2      g0                       the upper row
//      1       d1 + d2      (g0 + g1 + g2) / 2       both
//      2       d2 - d1      (g0 - g1 + g2) / 2       the upper row, and is taken from the lower
//      3       d3 - d1      g2                       the lower row
//
// Neither row reads beyond its own three, so a tile's halo is as wide as ever. Both transforms stay in registers.
//
// The host defines HALF_SUMS as 1 to sum the products in fp16, which a GeForce does at twice the rate. It does so only
// where it has shown that no such sum can overflow.
#pragma once

#include "slots.cuh"

static_assert(!HALF_SUMS || OPERANDS == FP16, "only fp16 operands can be summed in fp16");
constexpr int PRODUCTS = 4;

// `first` is this lane's place in the first of the pair's four input rows.
template <class S>
DEVICE void load_transformed(uint4 (&a)[PRODUCTS], const uint4* first) {
  uint4 d[4];
#pragma unroll
  for (int row = 0; row < 4; row++) d[row] = load_matrices(first + row * S::TILE_STRIDE);
  a[0] = add_operands<-1>(d[0], d[2]), a[1] = add_operands<1>(d[1], d[2]);
  a[2] = add_operands<-1>(d[2], d[1]), a[3] = add_operands<-1>(d[3], d[1]);
}

// A warp's products for COLUMNS columns of one pair of rows, on their way into those rows' fp32 sums.
template <int COLUMNS>
struct Chains {
#if HALF_SUMS
  u32 sums[PRODUCTS][COLUMNS / 4] = {};

  DEVICE u32* of(float*, float*, int product, int column) { return sums[product] + column / 4; }

  // Ends the chains, and starts new ones.
  DEVICE void add_to(float* upper, float* lower) {
#pragma unroll
    for (int i = 0; i < COLUMNS / 4; i++) {
      float2 m[PRODUCTS];
#pragma unroll
      for (int product = 0; product < PRODUCTS; product++)
        m[product] = halves_to_floats(sums[product][i]), sums[product][i] = 0;
      upper[2 * i] += m[0].x + m[1].x + m[2].x, upper[2 * i + 1] += m[0].y + m[1].y + m[2].y;
      lower[2 * i] += m[3].x + m[1].x - m[2].x, lower[2 * i + 1] += m[3].y + m[1].y - m[2].y;
    }
  }
#else
  // Products 1 and 2. The others go into one row each, and are summed there.
  float sums[2][COLUMNS / 2] = {};

  DEVICE float* of(float* upper, float* lower, int product, int column) {
    return (product == 0 ? upper : product == 3 ? lower : sums[product - 1]) + column / 2;
  }

  DEVICE void add_to(float* upper, float* lower) {
#pragma unroll
    for (int i = 0; i < COLUMNS / 2; i++) {
      upper[i] += sums[0][i] + sums[1][i], lower[i] += sums[0][i] - sums[1][i];
      sums[0][i] = sums[1][i] = 0;
    }
  }
#endif
};

// A step's weights lie as [16 columns][tap x][product][run][column], so that the first columns' come first.
constexpr int PRODUCT_SLOTS = 2 * 16, SLOTS_OF_16_COLUMNS = 3 * PRODUCTS * PRODUCT_SLOTS;
constexpr int MOMENTS = 12;

// Multiplies a patch, two runs deep, by a step's weights. The Shape is as in slots.cuh.
// Chains that are narrower than the Shape serve one part of it after another, and so end here.
// `meanwhile(moment)` is called at MOMENTS even intervals, for work that should run beside the products.
template <class S, int COLUMNS, class Work>
DEVICE void multiply_pair(float (&rows)[2][S::COLUMNS / 2], Chains<COLUMNS>& chains, int first_row, int first_weight,
                          Work meanwhile) {
  static_assert(S::RUNS == 2 && S::SHIFTS * PRODUCTS == MOMENTS, "a product is one mma deep for each of three taps");
  constexpr int PARTS = S::COLUMNS / COLUMNS;
  const int lane = threadIdx.x % 32;
  const uint4* pixels = shared + first_row + S::row_slot(lane % 16, lane / 16);
  const uint4* weights = shared + first_weight + lane / 8 % 2 * 16 + lane / 16 * 8 + lane % 8;
  uint4 a[S::SHIFTS][PRODUCTS];
#pragma unroll
  for (int part = 0; part < PARTS; part++) {
    float *upper = rows[0] + part * COLUMNS / 2, *lower = rows[1] + part * COLUMNS / 2;
#pragma unroll
    for (int turn = 0; turn < MOMENTS; turn++) {
      const int tap = turn / PRODUCTS, product = turn % PRODUCTS;
      if ((part * MOMENTS + turn) % PARTS == 0) meanwhile((part * MOMENTS + turn) / PARTS);
      if (part == 0 && product == 0) load_transformed<S>(a[tap], pixels + tap);
#pragma unroll
      for (int column = 0; column < COLUMNS; column += 16) {
        const int sixteen = (part * COLUMNS + column) / 16;
        const uint4 b = load_matrices(weights + sixteen * SLOTS_OF_16_COLUMNS + turn * PRODUCT_SLOTS);
        mma(chains.of(upper, lower, product, column), a[tap][product], b.x, b.y);
        mma(chains.of(upper, lower, product, column + 8), a[tap][product], b.z, b.w);
      }
    }
    if (PARTS > 1) chains.add_to(upper, lower);
  }
}
