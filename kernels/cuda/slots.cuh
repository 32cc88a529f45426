// How the sm80, sm75 and simt kernels fill shared memory and multiply from it, for convolutions and products alike.
//
// Shared memory is an array of slots, each one run of channels of one row (a pixel) or column. Neighbouring rows have
// neighbouring slots, so they are free of bank conflicts wherever they start. Each route provides:
//   SLOT_BYTES
//   Copies<COUNT>     a thread's copies in flight: start(i, slot, source, as_zeros), then finish()
//   multiply<Shape>   adds to a warp's sums, which are in the tensor cores' layout on every route
//
// A Shape has ROWS tiles of 16 rows, ROW_STRIDE slots apart; COLUMNS; RUNS, each ROW_RUN_STRIDE or COLUMN_RUN_STRIDE
// slots after the last; and SHIFTS (a convolution's taps), each of which takes new columns and moves the rows on a tile.
//
// The host defines TENSOR_CORES as 1 or 0, and SHARED_BYTES.
#pragma once

#include "numerics.cuh"

// The gap between runs puts the eight slots that are written together in different banks.
__host__ __device__ constexpr int run_stride(int rows, int runs) { return ceil_div(rows, 8) * 8 + 8 / runs; }

// Copies that wait in registers while a warp multiplies.
template <int COUNT, void PUT(int slot, const StoredRun&)>
struct HeldCopies {
  StoredRun held[COUNT];
  int slots[COUNT];

  DEVICE HeldCopies() {
#pragma unroll
    for (int i = 0; i < COUNT; i++) slots[i] = -1;
  }

  DEVICE void start(int i, int slot, const StoredRun* source, bool as_zeros) {
    slots[i] = slot;
    held[i] = {};
    if (!as_zeros) held[i] = load_run(source);
  }

  DEVICE void finish() {
#pragma unroll
    for (int i = 0; i < COUNT; i++)
      if (slots[i] >= 0) PUT(slots[i], held[i]);
  }
};

#if TENSOR_CORES
#include "slots_mma.cuh"
#else
#include "slots_simt.cuh"
#endif
