// Enough of CUDA to run a kernel on the CPU. Each thread is a fibre, and a warp runs alone until its next barrier.
// It includes nothing of the C++ library, which would take longer to compile than a kernel does.
#include <ucontext.h>

#define __host__
#define __device__
#define __global__
#define __shared__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __expf __builtin_expf
#define fmaf __builtin_fmaf
// Compiled once and not at each call. It also keeps GCC from assuming that memory is the same after a yield.
#define OUT_OF_LINE inline __attribute__((noipa))

template <class T> T min(T a, T b) { return b < a ? b : a; }
template <class T> T max(T a, T b) { return a < b ? b : a; }

struct alignas(16) uint4 { unsigned x, y, z, w; };
struct alignas(16) float4 { float x, y, z, w; };
struct float2 { float x, y; };
struct Index { unsigned x, y; };
static Index threadIdx, blockIdx, gridDim;

template <class T> T __ldg(const T* source) { return *source; }
inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline float __fdividef(float a, float b) { return a / b; }
inline float rsqrtf(float value) { return 1 / __builtin_sqrtf(value); }

enum class Waiting { FOR_WARP, FOR_BLOCK, FOR_EVER };

using Place = void* [5];  // what __builtin_setjmp fills
struct Fibre {
  Place place;
  Waiting waiting;
  unsigned exchanges;
};
constexpr unsigned MOST_THREADS = 512;
static Fibre fibres[MOST_THREADS];
// The odd size keeps the tops of the stacks out of each other's cache sets.
alignas(64) static char stacks[MOST_THREADS][(1 << 16) + 17 * 64];
static Place scheduler;
static void run_thread();

// GCC allows no __builtin_longjmp in a function that has a __builtin_setjmp.
OUT_OF_LINE void jump(Place place) { __builtin_longjmp(place, 1); }

// Passes the turn to the next lane that has not ended, or after the last lane to the scheduler.
OUT_OF_LINE void yield(Waiting waiting) {
  Fibre& fibre = fibres[threadIdx.x];
  fibre.waiting = waiting;
  if (__builtin_setjmp(fibre.place)) return;
  do threadIdx.x++;
  while (threadIdx.x % 32 && fibres[threadIdx.x].waiting == Waiting::FOR_EVER);
  jump(threadIdx.x % 32 ? fibres[threadIdx.x].place : scheduler);
}

inline void __syncthreads() { yield(Waiting::FOR_BLOCK); }

// Every lane's `value`. There are two tables, since the first lanes go on before the last have read this one.
template <class T>
const T* exchange(const T& value) {
  static T tables[2][32];
  T* table = tables[fibres[threadIdx.x].exchanges++ % 2];
  table[threadIdx.x % 32] = value;
  yield(Waiting::FOR_WARP);
  return table;
}

template <class T>
T __shfl_xor_sync(unsigned, T value, int distance) { return exchange(value)[threadIdx.x % 32 ^ distance]; }

template <class T>
T __shfl_sync(unsigned, T value, int lane) { return exchange(value)[lane]; }

inline void __syncwarp() { exchange(0); }

// A fibre serves the same thread of every block, since making one takes system calls.
static void serve_blocks() {
  if (!__builtin_setjmp(fibres[threadIdx.x].place)) jump(scheduler);
  for (;;) run_thread(), yield(Waiting::FOR_EVER);
}

OUT_OF_LINE void make_fibre() {
  ucontext_t start;
  getcontext(&start);
  start.uc_stack.ss_sp = stacks[threadIdx.x], start.uc_stack.ss_size = sizeof stacks[0];
  makecontext(&start, serve_blocks, 0);
  if (!__builtin_setjmp(scheduler)) setcontext(&start);
}

// Gives each lane of the warp one turn.
OUT_OF_LINE void resume(unsigned warp) {
  for (threadIdx.x = warp; fibres[threadIdx.x].waiting == Waiting::FOR_EVER;)
    if (++threadIdx.x == warp + 32) return;
  if (!__builtin_setjmp(scheduler)) jump(fibres[threadIdx.x].place);
}

static void run_block(unsigned threads) {
  for (threadIdx.x = 0; threadIdx.x < threads; threadIdx.x++) {
    Fibre& fibre = fibres[threadIdx.x];
    if (fibre.waiting != Waiting::FOR_EVER) make_fibre();
    fibre.waiting = Waiting::FOR_BLOCK, fibre.exchanges = 0;
  }
  do {
    for (unsigned warp = 0; warp < threads; warp += 32) {
      do resume(warp);
      while (fibres[warp].waiting == Waiting::FOR_WARP);
    }
  } while (fibres[0].waiting == Waiting::FOR_BLOCK);
}
