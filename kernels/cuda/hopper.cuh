// Hopper's barriers, copy engine (TMA) and warpgroup matrix instructions.
// Shared memory is addressed by its 32-bit offset throughout.
#pragma once

#include "basics.cuh"

constexpr int WARPGROUP = 128;

// The shuffle tells the compiler that a whole warp agrees, so what follows from it stays in uniform registers.
DEVICE int warpgroup_index() { return __shfl_sync(~0u, threadIdx.x / WARPGROUP, 0); }
DEVICE int warp_in_warpgroup() { return __shfl_sync(~0u, threadIdx.x % WARPGROUP / 32, 0); }

// The swizzles repeat at this distance.
constexpr int BUFFER_ALIGNMENT = 1024;

DEVICE u32 aligned_shared_memory() {
  extern __shared__ char shared[];
  return (u32(__cvta_generic_to_shared(shared)) + BUFFER_ALIGNMENT - 1) / BUFFER_ALIGNMENT * BUFFER_ALIGNMENT;
}

struct __align__(64) TensorMap {
  u64 opaque[16];
};

DEVICE void barrier_init(u32 barrier, u32 arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

// Lets the copy engine and wgmma see what this thread wrote to shared memory.
DEVICE void publish_to_async_units() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

DEVICE void barrier_arrive(u32 barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

DEVICE void barrier_expect_bytes(u32 barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

DEVICE void barrier_wait(u32 barrier, u32 parity) {
  asm volatile(
      "{ .reg .pred done;\n"
      "RETRY: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
      "@!done bra RETRY; }" ::"r"(barrier), "r"(parity)
      : "memory");
}

// Only one group of warps in a block may use this.
template <int THREADS>
DEVICE void sync_threads_among() { asm volatile("bar.sync 1, %0;" ::"n"(THREADS) : "memory"); }

// One thread's place in a ring of buffers that the copy engine fills and the consumer warps drain.
template <int STAGES, int STAGE_BYTES>
struct Ring {
  static constexpr int BUFFER_BYTES = STAGES * STAGE_BYTES;
  static constexpr int BARRIER_BYTES = STAGES * 16;

  u32 buffers, barriers;
  u32 stage = 0, parity = 0;
  u32 detour = 0;  // to other barriers for `filled`, if someone works on a buffer before the consumers do

  DEVICE u32 buffer() const { return buffers + stage * STAGE_BYTES; }
  DEVICE u32 filled() const { return barriers + stage * 16 + detour; }
  DEVICE u32 drained() const { return barriers + stage * 16 + 8; }

  DEVICE void init(u32 consumer_warps) const {
    for (int i = 0; i < STAGES; i++) {
      barrier_init(barriers + i * 16, 1);
      barrier_init(barriers + i * 16 + 8, consumer_warps);
    }
  }

  DEVICE void init_detour() const {
    for (int i = 0; i < STAGES; i++) barrier_init(barriers + i * 16 + detour, 1);
  }

  // The inverted parity lets the first lap through, when every buffer is still empty.
  DEVICE void claim(u32 bytes) const {
    barrier_wait(drained(), parity ^ 1);
    barrier_expect_bytes(filled(), bytes);
  }

  DEVICE void wait_until_filled() const { barrier_wait(filled(), parity); }

  DEVICE void release_previous() const {
    if (threadIdx.x % 32 == 0) barrier_arrive(barriers + (stage == 0 ? STAGES - 1 : stage - 1) * 16 + 8);
  }

  DEVICE void advance() {
    if (++stage == STAGES) stage = 0, parity ^= 1;
  }
};

// Whatever part of the box lies outside the tensor arrives as zeros.
DEVICE void copy_box(u32 destination, const TensorMap& map, int channel, int x, int y, int frame, int group,
                     u32 barrier) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes "
      "[%0], [%1, {%2, %3, %4, %5, %6}], [%7];"
      ::"r"(destination), "l"(&map), "r"(channel), "r"(x), "r"(y), "r"(frame), "r"(group), "r"(barrier)
      : "memory");
}

DEVICE void copy_bytes(u32 destination, const void* source, u32 bytes, u32 barrier) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               ::"r"(destination), "l"(source), "r"(bytes), "r"(barrier)
               : "memory");
}

DEVICE void copy_16_shared_bytes(u32 destination, u32 source) {
  asm volatile("{ .reg .b64 low, high; ld.shared.v2.b64 {low, high}, [%1]; st.shared.v2.b64 [%0], {low, high}; }"
               ::"r"(destination), "r"(source)
               : "memory");
}

DEVICE void prefetch_to_l2(const void* source, u32 bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(source), "r"(bytes) : "memory");
}

template <int REGISTERS>
DEVICE void shrink_registers_to() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS)); }

template <int REGISTERS>
DEVICE void grow_registers_to() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS)); }

enum Swizzle : u32 { SWIZZLE_128B = 1, SWIZZLE_64B = 2 };

// A wgmma operand whose rows are as long as its swizzle, in groups of eight rows `group_stride` bytes apart.
// The swizzle follows the absolute address, so an operand may start at any row.
struct Operand {
  u32 low, high;  // halves of the descriptor, apart so that a shift is one 32-bit add

  // Only a transposed operand is wider than its rows. It goes on `row_stride` bytes further.
  DEVICE static Operand at(u32 address, u32 group_stride, Swizzle swizzle, u32 row_stride = 16) {
    return {(address & 0x3ffff) >> 4 | row_stride >> 4 << 16, group_stride >> 4 | u32(swizzle) << 30};
  }

  DEVICE u64 shifted_by(int bytes) const {
    u64 descriptor;
    asm("mov.b64 %0, {%1, %2};" : "=l"(descriptor) : "r"(low + (bytes >> 4)), "r"(high));
    return descriptor;
  }
};

DEVICE void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int STILL_RUNNING>
DEVICE void wgmma_wait() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(STILL_RUNNING) : "memory"); }

// wgmma runs behind the compiler's back; this keeps ordinary uses of its sums on their side of a wait.
template <int COUNT>
DEVICE void pin_registers(float (&sums)[COUNT]) {
#pragma unroll
  for (int i = 0; i < COUNT; i++) asm volatile("" : "+f"(sums[i])::"memory");
}
