// What every matrix product kernel is given, which tile a block takes, and how its sums are stored.
// The host defines TILE_ROWS, TILE_COLUMNS, BLOCK_K and PARAMS_BYTES.
#pragma once

#include "numerics.cuh"

struct Product {
  Element* output;      // dense [item][row][column]
  const Element* bias;  // or null
  int rows, columns, depth;
  u32 tiles;
  // A's depth comes in slabs of whole steps. Each is in the same columns as the last, `slab_rows` further down.
  int slab_depth, slab_rows;
};

struct Tile {
  int item, row, column;

  // Tiles go down a band of rows before they go across, so those that run together read few rows and few columns.
  DEVICE Tile(const Product& p, u32 index) {
    constexpr int BAND = 16;
    const u32 down = ceil_div(p.rows, TILE_ROWS), across = ceil_div(p.columns, TILE_COLUMNS);
    item = index / (down * across);
    const u32 place = index % (down * across), top = place / across / BAND * BAND;
    const u32 height = min(down - top, u32(BAND)), place_in_band = place - top * across;
    row = (top + place_in_band % height) * TILE_ROWS;
    column = place_in_band / height * TILE_COLUMNS;
  }
};

// Four neighbouring lanes hold a 4x4 matrix, a row each.
DEVICE uint4 transpose_among_four_lanes(u32 (&values)[4]) {
#pragma unroll
  for (int distance = 1; distance <= 2; distance *= 2) {
    const bool upper = threadIdx.x & distance;
#pragma unroll
    for (int low = 0; low < 4; low++) {
      if (low & distance) continue;
      const u32 received = __shfl_xor_sync(~0u, upper ? values[low] : values[low + distance], distance);
      values[low] = upper ? received : values[low];
      values[low + distance] = upper ? values[low + distance] : received;
    }
  }
  return {values[0], values[1], values[2], values[3]};
}

// A warp's 16 rows in the tensor cores' layout: a lane has 2 of every 8 columns, in two rows 8 apart.
template <int SUMS>
DEVICE void store_sums(const Product& p, int item, int first_row, int first_column, float (&sums)[SUMS]) {
  const int lane = threadIdx.x % 4, row = first_row + threadIdx.x % 32 / 4, columns_left = p.columns - first_column;
  const auto column_of = [lane](int i) { return i / 4 * 8 + lane * 2 + i % 2; };
  if (p.bias != nullptr) {
#pragma unroll
    for (int i = 0; i < SUMS; i++)
      if (column_of(i) < columns_left) sums[i] += to_float(__ldg(p.bias + first_column + column_of(i)));
  }
#pragma unroll
  for (int half = 0; half < 2; half++) {
    Element* output = p.output + opaque((i64(item) * p.rows + row + 8 * half) * p.columns + first_column);
    const int columns = row + 8 * half < p.rows ? columns_left : 0;
    if (ELEMENT != FP32 && p.columns % RUN == 0) {
      // Pairs would fill only half of each 32-byte sector, so lanes trade them for whole runs.
#pragma unroll
      for (int first = 2 * half; first < SUMS; first += 16) {
        u32 pairs[4];
#pragma unroll
        for (int i = 0; i < 4; i++) pairs[i] = pack_pair(sums[first + 4 * i], sums[first + 4 * i + 1]);
        const uint4 run = transpose_among_four_lanes(pairs);
        const int column = first / 4 * 8 + lane * RUN;
        if (column < columns) *reinterpret_cast<uint4*>(output + column) = run;
      }
    } else {
#pragma unroll
      for (int i = 0; i < SUMS; i++)
        if (i / 2 % 2 == half && column_of(i) < columns) output[column_of(i)] = to_element(sums[i]);
    }
  }
}
