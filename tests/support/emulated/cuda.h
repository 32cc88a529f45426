// Enough of CUDA to run a kernel on the CPU. Each thread is a fibre, and a warp runs alone until its next barrier.
#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <functional>
#include <vector>

#define __host__
#define __device__
#define __global__
#define __shared__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __expf expf

using std::max;
using std::min;

struct alignas(16) uint4 { unsigned x, y, z, w; };
struct alignas(16) float4 { float x, y, z, w; };
struct float2 { float x, y; };
struct Index { unsigned x, y; };
static Index threadIdx, blockIdx, gridDim;

template <class T> T __ldg(const T* source) { return *source; }
inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline float __fdividef(float a, float b) { return a / b; }
inline float rsqrtf(float value) { return 1 / sqrtf(value); }

enum class Waiting { TO_START, FOR_WARP, FOR_BLOCK, FOR_EVER };

struct Fibre {
  jmp_buf place;
  Waiting waiting;
  unsigned exchanges;
  char stack[1 << 16];
};
static Fibre fibres[512];
static jmp_buf scheduler;
static std::function<void()> kernel;

static void yield(Waiting waiting) {
  fibres[threadIdx.x].waiting = waiting;
  if (!_setjmp(fibres[threadIdx.x].place)) _longjmp(scheduler, 1);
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

static void resume(Fibre& fibre) {
  if (fibre.waiting == Waiting::FOR_EVER || _setjmp(scheduler)) return;
  if (fibre.waiting != Waiting::TO_START) _longjmp(fibre.place, 1);
  ucontext_t start;
  getcontext(&start);
  start.uc_stack.ss_sp = fibre.stack, start.uc_stack.ss_size = sizeof fibre.stack;
  makecontext(&start, [] { kernel(), yield(Waiting::FOR_EVER); }, 0);
  setcontext(&start);
}

static void run_block(unsigned threads) {
  for (unsigned i = 0; i < threads; i++) fibres[i].waiting = Waiting::TO_START, fibres[i].exchanges = 0;
  do {
    for (unsigned warp = 0; warp < threads; warp += 32) {
      do {
        for (threadIdx.x = warp; threadIdx.x < warp + 32; threadIdx.x++) resume(fibres[threadIdx.x]);
      } while (fibres[warp].waiting == Waiting::FOR_WARP);
    }
  } while (fibres[0].waiting == Waiting::FOR_BLOCK);
}
