// How the sm80, sm75 and simt kernels fill shared memory and multiply from it, for convolutions and products alike.
//
// Shared memory is an array of slots, each one run of channels of one row (a pixel) or column.
// Each route provides:
//   SLOT_BYTES
//   Copies<COUNT>     a thread's copies in flight: start(i, slot, source, as_zeros), then finish<PENDING>(), which
//                     may leave the copies of the last PENDING calls in flight. Unless they are IN_REGISTERS, finish
//                     also waits for those that other Copies started
//   multiply<Shape>   adds to a warp's sums, which are in the tensor cores' layout on every route
//
// A Shape says what a warp multiplies: ROWS tiles of 16 rows by COLUMNS, RUNS deep. It does so SHIFTS times (a
// convolution's taps), each with new columns and with the rows moved on by a tile. It also says where the slots are:
//   row_slot(row, run), column_slot(column, run)    for the first 16 of each
//   EIGHT_LINES, TILE_STRIDE, SHIFT_STRIDE          from there to 8 rows or columns on, a tile on, a shift's columns on
// On tensor cores, with COLUMNS_ACROSS a slot of columns holds eight of them at one depth:
//   slot_across(depth, run of columns), EIGHT_DEEP  for the first 16 depths, and from there to 8 on
//
// The host defines TENSOR_CORES as 1 or 0, and SHARED_BYTES.
#pragma once

#include "numerics.cuh"

// Copies that wait in registers while a warp multiplies.
template <int COUNT, void PUT(int slot, const StoredRun&)>
struct HeldCopies {
  static constexpr bool IN_REGISTERS = true;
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

  DEVICE void start_if(bool wanted, int i, int slot, const StoredRun* source, bool as_zeros) {
    start(i, wanted ? slot : -1, source, as_zeros || !wanted);
  }

  template <int PENDING = 0>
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
