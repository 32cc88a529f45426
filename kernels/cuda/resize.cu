// Copies matrices of any strides into dense ones of another size, cropped or padded with zeros.
// A thread writes 16 aligned bytes, which may cross the end of a row. The host defines BITS, THREADS and PARAMS_BYTES.
#include "basics.cuh"

#if BITS == 8
using Value = unsigned char;
#elif BITS == 16
using Value = unsigned short;
#else
using Value = u32;
#endif

struct Params {
  const Value* input;
  Value* output;
  i64 item_stride, row_stride, column_stride;
  u64 size;  // of the output
  u32 input_rows, input_columns, rows, columns;
};
static_assert(sizeof(Params) == PARAMS_BYTES, "the host lays out Params differently");

constexpr int CHUNK = sizeof(uint4) / sizeof(Value);

// Dividing in 64 bits would take longer than the copy.
DEVICE u64 divide(u64 value, u32 divisor) { return value >> 32 ? value / divisor : u32(value) / divisor; }

extern "C" __global__ void __launch_bounds__(THREADS) resize(const Params p) {
  const u64 first = (u64(blockIdx.x) * THREADS + threadIdx.x) * CHUNK;
  if (first >= p.size) return;
  const u64 line = divide(first, p.columns);
  u64 item = divide(line, p.rows);
  u32 row = line - item * p.rows, column = first - line * p.columns;
  const auto source = [&] { return p.input + item * p.item_stride + row * p.row_stride + column * p.column_stride; };

  union {
    uint4 bits;
    Value values[CHUNK];
  } chunk;
  if (row < p.input_rows && column + CHUNK <= min(p.input_columns, p.columns) && p.column_stride == 1) {
    const Value* values = source();
#pragma unroll
    for (int i = 0; i < CHUNK; i++) chunk.values[i] = __ldg(values + i);
  } else {
#pragma unroll
    for (int i = 0; i < CHUNK; i++) {
      chunk.values[i] = first + i < p.size && row < p.input_rows && column < p.input_columns ? *source() : 0;
      if (++column == p.columns) column = 0, row++;
      if (row == p.rows) row = 0, item++;
    }
  }

  if (first + CHUNK <= p.size) {
    *reinterpret_cast<uint4*>(p.output + first) = chunk.bits;
  } else {
#pragma unroll
    for (int i = 0; i < CHUNK; i++)
      if (first + i < p.size) p.output[first + i] = chunk.values[i];
  }
}
