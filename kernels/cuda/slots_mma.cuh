// slots.cuh on tensor cores: Turing's with BEFORE_AMPERE, else those of Ampere and later cards.
#pragma once

#include "mma.cuh"
#include "warp_ptx.cuh"

extern __shared__ uint4 shared[];
constexpr int SLOT_BYTES = sizeof(uint4);

#if BEFORE_AMPERE

DEVICE void put(int slot, const StoredRun& run) { shared[slot] = run.bits[0]; }

template <int COUNT>
using Copies = HeldCopies<COUNT, put>;

template <class Sum>
DEVICE void mma(Sum* sums, uint4 a, u32 b_first, u32 b_second) {
  mma_16x8x8(sums, a.x, a.y, b_first);
  mma_16x8x8(sums, a.z, a.w, b_second);
}

#else

template <int COUNT>
struct Copies {
  static constexpr bool IN_REGISTERS = false;
  DEVICE void start(int, int slot, const StoredRun* source, bool as_zeros) {
    copy_async(shared + slot, source, as_zeros);
  }
  DEVICE void start_if(bool wanted, int, int slot, const StoredRun* source, bool as_zeros) {
    copy_async_if(wanted, shared + slot, source, as_zeros);
  }
  template <int PENDING = 0>
  DEVICE void finish() { wait_for_async_copies<PENDING>(); }
};

template <class Sum>
DEVICE void mma(Sum* sums, uint4 a, u32 b_first, u32 b_second) { mma_16x8x16(sums, a, b_first, b_second); }

#endif

// 16 columns from `column` on, two runs deep from `run` on.
template <class S>
DEVICE uint4 load_columns(int first_slot, int column, int run) {
  const int lane = threadIdx.x % 32;
  if constexpr (S::COLUMNS_ACROSS) {
    return load_transposed_matrices(shared + first_slot + S::slot_across(lane % 16, column / RUN + lane / 16) +
                                    run * S::EIGHT_DEEP);
  } else {
    return load_matrices(shared + first_slot + S::column_slot(lane / 16 * 8 + lane % 8, run + lane / 8 % 2) +
                         column / 8 * S::EIGHT_LINES);
  }
}

// One mma covers 16 rows by 8 columns, two runs deep.
template <class S>
DEVICE void multiply(float (&sums)[S::ROWS][S::COLUMNS / 2], int first_row, int first_column) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int run = 0; run < S::RUNS; run += 2) {
    const uint4* rows = shared + first_row + S::row_slot(lane % 16, run + lane / 16);
    // The taps share most of their rows, so each is loaded once for all of them.
    uint4 a[S::ROWS + S::SHIFTS - 1];
#pragma unroll
    for (int tap = 0; tap < S::SHIFTS; tap++) {
#pragma unroll
      for (int row = tap == 0 ? 0 : S::ROWS - 1 + tap; row < S::ROWS + tap; row++)
        a[row] = load_matrices(rows + row * S::TILE_STRIDE);
#pragma unroll
      for (int column = 0; column < S::COLUMNS; column += 16) {
        const uint4 b = load_columns<S>(first_column + tap * S::SHIFT_STRIDE, column, run);
#pragma unroll
        for (int row = 0; row < S::ROWS; row++) mma(sums[row] + column / 2, a[row + tap], b.x, b.y);
#pragma unroll
        for (int row = 0; row < S::ROWS; row++) mma(sums[row] + column / 2 + 4, a[row + tap], b.z, b.w);
      }
    }
  }
}

// A warp's operands for two runs of depth, for a loop that loads them ahead of their use.
template <class S>
struct Operands {
  uint4 a[S::ROWS], b[S::COLUMNS / 16];

  DEVICE void load(int first_row, int first_column, int run) {
    const uint4* rows = shared + first_row + S::row_slot(threadIdx.x % 16, run + threadIdx.x / 16 % 2);
#pragma unroll
    for (int row = 0; row < S::ROWS; row++) a[row] = load_matrices(rows + row * S::TILE_STRIDE);
#pragma unroll
    for (int i = 0; i < S::COLUMNS / 16; i++) b[i] = load_columns<S>(first_column, 16 * i, run);
  }

  DEVICE void multiply(float (&sums)[S::ROWS][S::COLUMNS / 2]) const {
#pragma unroll
    for (int i = 0; i < S::COLUMNS / 8; i++)
#pragma unroll
      for (int turn = 0; turn < S::ROWS; turn++) {
        // Going back and forth, each mma shares an operand with the one before it.
        const int row = i % 2 ? S::ROWS - 1 - turn : turn;
        const uint4 pair = b[i / 2];
        mma(sums[row] + 4 * i, a[row], i % 2 ? pair.z : pair.x, i % 2 ? pair.w : pair.y);
      }
  }
};
