#include "cuda.h"
#include "kernel.cu"

#ifdef SHARED_BYTES
std::remove_extent_t<decltype(shared)> shared[SHARED_BYTES / 16];
#endif

extern "C" void launch(unsigned columns, unsigned rows, unsigned threads, const Params* params) {
  kernel = [params] { ENTRY(*params); };
  gridDim = {columns, rows};
  for (blockIdx.y = 0; blockIdx.y < rows; blockIdx.y++) {
    for (blockIdx.x = 0; blockIdx.x < columns; blockIdx.x++) {
#ifdef SHARED_BYTES
      memset(shared, 0xff, SHARED_BYTES);  // NaN in every type
#endif
      run_block(threads);
    }
  }
}
