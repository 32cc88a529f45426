// GroupNorm over whole frames, as three kernels: each row's sums, each frame's totals, and the norm with SiLU.
//
// A row is summed in an order that its width and channels fix, and rows are added from the top down. So a frame may
// come in any bands of rows, and no bit changes.
// The host defines MAX_FRAMES, THREADS, PIXELS_PER_THREAD, SHARED_BYTES and PARAMS_BYTES.
#include "numerics.cuh"

struct Sums {
  double values, squares;
};

struct Params {
  const StoredRun* input[MAX_FRAMES];  // from the first row that is worked on
  StoredRun* output[MAX_FRAMES];       // may be the input
  Sums* row_sums;                      // [frame][row][group]
  Sums* totals;                        // [frame][group]
  const float *gain, *shift;
  double weight;                       // of one value in a group's mean
  int rows, width, runs;
  int groups, group_channels;
  int continues;                       // 1 if `totals` holds earlier rows
  int silu, as_fp16;
  float epsilon;
};
static_assert(sizeof(Params) == PARAMS_BYTES, "the host lays out Params differently");

extern __shared__ uint4 shared[];

// A thread keeps to one run of channels, and a lane of threads takes one pixel at a time.
struct Share {
  int lanes, lane, run;
  DEVICE explicit Share(const Params& p)
      : lanes(THREADS / p.runs), lane(threadIdx.x / p.runs), run(threadIdx.x % p.runs) {}
};

// A block takes a row. It sums distances from the row's first pixel, so a large mean costs fp32 no digits.
extern "C" __global__ void __launch_bounds__(THREADS) group_row_sums(const Params p) {
  Run *const distances = reinterpret_cast<Run*>(shared), *const squares = distances + THREADS;
  Run* const pivots = squares + THREADS;
  const Share own(p);
  // From the bottom, which the convolution has just left in L2.
  const int row = p.rows - 1 - blockIdx.x;
  const StoredRun* input = p.input[blockIdx.y] + i64(row) * p.width * p.runs + own.run;

  if (own.lane < own.lanes) {
    const Run pivot = unpack(load_run(input));
    Run distance = {}, square = {};
#pragma unroll 8
    for (int x = own.lane; x < p.width; x += own.lanes) {
      const Run pixel = unpack(load_run(input + x * p.runs));
#pragma unroll
      for (int i = 0; i < RUN; i++) {
        const float away = pixel.value[i] - pivot.value[i];
        distance.value[i] += away, square.value[i] = fmaf(away, away, square.value[i]);
      }
    }
    distances[threadIdx.x] = distance, squares[threadIdx.x] = square, pivots[threadIdx.x] = pivot;
  }
  __syncthreads();

  if (threadIdx.x >= p.groups) return;
  Sums sums = {};
  for (int channel = threadIdx.x * p.group_channels; channel < (threadIdx.x + 1) * p.group_channels; channel++) {
    float distance = 0, square = 0;
    for (int thread = channel / RUN; thread < own.lanes * p.runs; thread += p.runs)
      distance += distances[thread].value[channel % RUN], square += squares[thread].value[channel % RUN];
    const double pivot = pivots[channel / RUN].value[channel % RUN], values = distance + pivot * p.width;
    sums.values += values, sums.squares += square + pivot * (distance + values);
  }
  p.row_sums[(i64(blockIdx.y) * p.rows + row) * p.groups + threadIdx.x] = sums;
}

// A block takes one group of a frame. All its threads fetch rows, and one adds them in order.
extern "C" __global__ void __launch_bounds__(THREADS) group_totals(const Params p) {
  Sums *const fetched = reinterpret_cast<Sums*>(shared), &stored = p.totals[blockIdx.y * p.groups + blockIdx.x];
  const Sums* rows = p.row_sums + i64(blockIdx.y) * p.rows * p.groups + blockIdx.x;
  Sums total = p.continues && threadIdx.x == 0 ? stored : Sums{};
  for (int first = 0; first < p.rows; first += THREADS) {
    const int count = min(THREADS, p.rows - first);
    if (threadIdx.x < count) fetched[threadIdx.x] = rows[i64(first + threadIdx.x) * p.groups];
    __syncthreads();
    if (threadIdx.x == 0) {
#pragma unroll 8
      for (int row = 0; row < count; row++) total.values += fetched[row].values, total.squares += fetched[row].squares;
    }
    __syncthreads();
  }
  if (threadIdx.x == 0) stored = total;
}

extern "C" __global__ void __launch_bounds__(THREADS) group_norm(const Params p) {
  float *const means = reinterpret_cast<float*>(shared), *const inverse_deviations = means + THREADS;
  if (threadIdx.x < p.groups) {
    const Sums total = p.totals[blockIdx.y * p.groups + threadIdx.x];
    const double mean = total.values * p.weight;
    const float variance = total.squares * p.weight - mean * mean;
    means[threadIdx.x] = mean, inverse_deviations[threadIdx.x] = rsqrtf((variance < 0 ? 0 : variance) + p.epsilon);
  }
  __syncthreads();

  const Share own(p);
  if (own.lane >= own.lanes) return;
  Run gain = load_constants(p.gain + own.run * RUN), shift = load_constants(p.shift + own.run * RUN);
#pragma unroll
  for (int i = 0; i < RUN; i++) {
    // Channels past the last have no gain and no shift.
    const int group = min((own.run * RUN + i) / p.group_channels, p.groups - 1);
    gain.value[i] *= inverse_deviations[group];
    shift.value[i] = fmaf(-means[group], gain.value[i], shift.value[i]);
  }

  // Loads go ahead of stores by hand, since the compiler cannot tell that they never overlap.
  constexpr int AHEAD = 4;
  const i64 first = i64(blockIdx.x) * own.lanes * PIXELS_PER_THREAD + own.lane;
  const int pixels = min(i64(p.rows) * p.width - first, i64(own.lanes) * PIXELS_PER_THREAD);
  const StoredRun* input = p.input[blockIdx.y] + first * p.runs + own.run;
  StoredRun* output = p.output[blockIdx.y] + first * p.runs + own.run;
  for (int start = 0; start < pixels; start += AHEAD * own.lanes) {
    StoredRun loaded[AHEAD] = {};
#pragma unroll
    for (int i = 0; i < AHEAD; i++)
      if (const int pixel = start + i * own.lanes; pixel < pixels) loaded[i] = load_run(input + pixel * p.runs);
#pragma unroll
    for (int i = 0; i < AHEAD; i++)
      if (const int pixel = start + i * own.lanes; pixel < pixels)
        store_run(output + pixel * p.runs, pack(normalise(unpack(loaded[i]), 1, gain, shift, p.silu), p.as_fp16));
  }
}
