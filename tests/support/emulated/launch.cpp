#include "cuda.h"
#include "kernel.cu"

#ifdef SHARED_BYTES
__typeof__(shared[0]) shared[SHARED_BYTES / 16];
#endif

static const Params* launched;
static void run_thread() { ENTRY(*launched); }

#pragma GCC visibility push(default)
extern "C" void launch(unsigned columns, unsigned rows, unsigned threads, const Params* params) {
  launched = params;
  gridDim = {columns, rows};
  for (blockIdx.y = 0; blockIdx.y < rows; blockIdx.y++) {
    for (blockIdx.x = 0; blockIdx.x < columns; blockIdx.x++) {
#ifdef SHARED_BYTES
      __builtin_memset(shared, 0xff, SHARED_BYTES);  // NaN in every type
#endif
      run_block(threads);
    }
  }
}
