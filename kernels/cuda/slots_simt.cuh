// slots.cuh with nothing but fp32 multiply-adds, for any card and for ZLUDA.
#pragma once

// Values are widened on their way in. A slot's first four channels lie in one half of this, its last four in the other.
extern __shared__ float4 shared[];
constexpr int SLOT_BYTES = 2 * sizeof(float4), SECOND_HALF = SHARED_BYTES / SLOT_BYTES;

DEVICE void put(int slot, const StoredRun& stored) {
  const Run run = unpack(stored);
  shared[slot] = {run.value[0], run.value[1], run.value[2], run.value[3]};
  shared[slot + SECOND_HALF] = {run.value[4], run.value[5], run.value[6], run.value[7]};
}

template <int COUNT>
using Copies = HeldCopies<COUNT, put>;

template <class S>
DEVICE void multiply(float (&sums)[S::ROWS][S::COLUMNS / 2], int first_row, int first_column) {
  const int lane = threadIdx.x % 32;
  // Not unrolled, to stay within the instruction cache.
#pragma unroll 1
  for (u32 pass = 0; pass < 2 * S::SHIFTS * S::RUNS; pass++) {
    const int half = pass % 2 * SECOND_HALF, run = pass / 2 % S::RUNS, tap = pass / 2 / S::RUNS;
    const float4* rows = shared + half + first_row + tap * S::TILE_STRIDE + S::row_slot(lane / 4, run);
    const float4* taps = shared + half + first_column + tap * S::SHIFT_STRIDE;
    const float4* columns[2] = {taps + S::column_slot(lane % 4 * 2, run), taps + S::column_slot(lane % 4 * 2 + 1, run)};

    float4 a[2 * S::ROWS];
#pragma unroll
    for (int row = 0; row < 2 * S::ROWS; row++) a[row] = rows[row / 2 * S::TILE_STRIDE + row % 2 * S::EIGHT_LINES];
#pragma unroll
    for (int i = 0; i < S::COLUMNS / 4; i++) {
      const float4 b = columns[i % 2][i / 2 * S::EIGHT_LINES];
#pragma unroll
      for (int row = 0; row < 2 * S::ROWS; row++) {
        float& sum = sums[row / 2][i / 2 * 4 + row % 2 * 2 + i % 2];
        sum = fmaf(a[row].w, b.w, fmaf(a[row].z, b.z, fmaf(a[row].y, b.y, fmaf(a[row].x, b.x, sum))));
      }
    }
  }
}
