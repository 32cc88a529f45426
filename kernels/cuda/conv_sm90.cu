// Implicit-GEMM convolution of channels-last frames on Hopper, causal in time and zero-padded in space,
// with bias, residual, channel norm and SiLU fused.
//
// A block computes one tile at a time: TILE_HEIGHT x TILE_WIDTH pixels by TILE_CHANNELS channels. A producer thread
// copies in the tile's patch of input, halo included, BLOCK_K channels at a time. Two consumer warpgroups then take
// every spatial tap from that one patch by shifting their operand by whole pixels.
//
// The host defines:
//   TAPS            1 or 3 for a square kernel; 2 for the four phases of a 3x3 kernel after 2x nearest upsampling
//   TILE_WIDTH, TILE_HEIGHT, TILE_CHANNELS, BLOCK_K, PATCH_STAGES, WEIGHT_STAGES, SHARED_BYTES
//   FLOAT_OUTPUT    1 to store unpadded fp32 with bias alone, as a decoder's last layer does
//   MAX_INPUTS, MAX_OUTPUTS, PARAMS_BYTES
#include "hopper.cuh"
#include "wgmma.cuh"

struct Params {
  TensorMap input[MAX_INPUTS];            // `history` earlier frames, then `frames` new ones
  const Element* residual[MAX_OUTPUTS];   // null where absent, as are `raw` and `normed`
  void* raw[MAX_OUTPUTS];
  Element* normed[MAX_OUTPUTS];
  const char* weights;                    // [phase][channel tile][time tap][k block][tap y][tap x][channel][k]
  const float* bias;                      // [phase][channel tile][channel]
  const float* gain;
  int height, width;                      // of the input
  int frames, history;
  int time_taps, k_blocks;
  int phases, channel_tiles;              // a phase is a pixel parity when upsampling, else one of a frame's outputs
  int pixel_stride;                       // of the output, in elements
  int silu;
};
static_assert(sizeof(Params) == PARAMS_BYTES, "the host lays out Params differently");

constexpr bool UPSAMPLE = TAPS == 2;
constexpr int SCALE = UPSAMPLE ? 2 : 1;

// One wgmma covers a square of 8x8 pixels, and a consumer owns one row of such squares.
constexpr int SQUARE = 8, SQUARES = TILE_WIDTH / SQUARE, CONSUMERS = TILE_HEIGHT / SQUARE;
constexpr int MMA_K = 16, ROW_BYTES = BLOCK_K * sizeof(Element);
static_assert(CONSUMERS == 2, "the register split below is for two consumers");
static_assert(ROW_BYTES == 64, "operands use the 64-byte swizzle");

constexpr int PATCH_WIDTH = TILE_WIDTH + TAPS - 1, PATCH_HEIGHT = TILE_HEIGHT + TAPS - 1;
constexpr int PATCH_PITCH = PATCH_WIDTH * ROW_BYTES, PATCH_BYTES = PATCH_HEIGHT * PATCH_PITCH;
constexpr int TAP_BYTES = TILE_CHANNELS * ROW_BYTES, TAP_ROW_BYTES = TAPS * TAP_BYTES;
constexpr int ALIGNMENT = 1024;

using PatchRing = Ring<PATCH_STAGES, (PATCH_BYTES + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT>;
using WeightRing = Ring<WEIGHT_STAGES, TAP_ROW_BYTES>;
static_assert(ALIGNMENT + PatchRing::BUFFER_BYTES + WeightRing::BUFFER_BYTES + PatchRing::BARRIER_BYTES +
                      WeightRing::BARRIER_BYTES <= SHARED_BYTES,
              "the rings do not fit in the shared memory that the host asks for");

struct Tile {
  int x, y, frame;       // origin in the input
  int weight_tile;       // phase and channel tile as one index
  int channel;           // first output channel
  int phase_x, phase_y;
  int output_frame;
  int first_time_tap;    // earlier taps would read the zeros before the clip

  DEVICE static int columns(const Params& p) { return (p.width + TILE_WIDTH - 1) / TILE_WIDTH; }

  DEVICE static int count(const Params& p) {
    return (p.height + TILE_HEIGHT - 1) / TILE_HEIGHT * columns(p) * p.frames * p.phases * p.channel_tiles;
  }

  // Tiles that read the same pixels get neighbouring indices, so they run together and share L2.
  DEVICE Tile(const Params& p, u32 index) {
    const u32 weight_tiles = p.phases * p.channel_tiles;
    weight_tile = index % weight_tiles;
    frame = index / weight_tiles % p.frames;
    const u32 place = index / weight_tiles / p.frames;
    x = place % columns(p) * TILE_WIDTH;
    y = place / columns(p) * TILE_HEIGHT;

    const int phase = u32(weight_tile) / p.channel_tiles;
    channel = (weight_tile - phase * p.channel_tiles) * TILE_CHANNELS;
    phase_x = UPSAMPLE ? phase % 2 : 0;
    phase_y = UPSAMPLE ? phase / 2 : 0;
    output_frame = UPSAMPLE ? frame : frame * p.phases + phase;
    first_time_tap = max(0, p.time_taps - 1 - p.history - frame);
  }

  // Where the result for an input pixel starts in an output frame.
  DEVICE i64 output_offset(const Params& p, int pixel_x, int pixel_y) const {
    return (i64(pixel_y * SCALE + phase_y) * (p.width * SCALE) + pixel_x * SCALE + phase_x) * p.pixel_stride;
  }
};

// The producer runs ahead of the consumers, so the residual is in L2 by the time they ask for it.
DEVICE void prefetch_residual(const Params& p, const Tile& tile) {
  const Element* residual = p.residual[tile.output_frame];
  if (residual == nullptr || tile.weight_tile != 0 || UPSAMPLE) return;
  const u32 row_bytes = min(TILE_WIDTH, p.width - tile.x) * p.pixel_stride * sizeof(Element);
#pragma unroll 1
  for (int y = tile.y; y < min(tile.y + TILE_HEIGHT, p.height); y++)
    prefetch_to_l2(residual + tile.output_offset(p, tile.x, y), row_bytes);
}

DEVICE void produce(const Params& p, const Tile& tile, PatchRing& patches, WeightRing& weights) {
  prefetch_residual(p, tile);
  const int left = tile.x - TAPS / 2 + tile.phase_x, top = tile.y - TAPS / 2 + tile.phase_y;
  const char* source =
      p.weights + i64(tile.weight_tile * p.time_taps + tile.first_time_tap) * p.k_blocks * (TAPS * TAP_ROW_BYTES);
#pragma unroll 1
  for (int time_tap = tile.first_time_tap; time_tap < p.time_taps; time_tap++) {
    const TensorMap& input = p.input[p.history + tile.frame - (p.time_taps - 1) + time_tap];
#pragma unroll 1
    for (int k_block = 0; k_block < p.k_blocks; k_block++) {
      patches.claim(PATCH_BYTES);
      copy_box(patches.buffer(), input, k_block * BLOCK_K, left, top, patches.filled());
      patches.advance();
#pragma unroll
      for (int tap_y = 0; tap_y < TAPS; tap_y++, source += TAP_ROW_BYTES) {
        weights.claim(TAP_ROW_BYTES);
        copy_bytes(weights.buffer(), source, TAP_ROW_BYTES, weights.filled());
        weights.advance();
      }
    }
  }
}

// A consumer thread's share of a tile: two pixels, one above the other, in each square. Four neighbouring lanes share
// those pixels. In every group of 8 GEMM columns, wgmma gives a lane 2; the host orders the weights so that a lane's
// columns from 4 groups in a row are one run of 8 channels.
struct Fragment {
  static constexpr int PIXELS = 2 * SQUARES, LANES = 4, RUN_STRIDE = LANES * RUN, RUNS = TILE_CHANNELS / RUN_STRIDE;

  float sums[SQUARES][TILE_CHANNELS / 2];

  DEVICE static int lane() { return threadIdx.x % LANES; }
  DEVICE static int x(int pixel) { return pixel / 2 * SQUARE + threadIdx.x % 32 / LANES; }
  DEVICE static int y(int pixel) { return threadIdx.x / 32 * 2 + pixel % 2; }
  DEVICE static int channel(int run) { return run * RUN_STRIDE + lane() * RUN; }

  DEVICE float& sum(int pixel, int index) { return sums[pixel / 2][index / 2 * 4 + pixel % 2 * 2 + index % 2]; }

  DEVICE Run get(int pixel, int run) {
    Run result;
#pragma unroll
    for (int i = 0; i < RUN; i++) result.value[i] = sum(pixel, run * RUN + i);
    return result;
  }

  DEVICE void pin() {
#pragma unroll
    for (int square = 0; square < SQUARES; square++) pin_registers(sums[square]);
  }
};

// Where a thread's fragment lies in an output frame.
struct Placement {
  i64 origin, row_stride;
  int square_stride, columns_left, rows_left, channels_left;

  DEVICE Placement(const Params& p, const Tile& tile, int lane_channel) {
    const int x = tile.x + Fragment::x(0), y = tile.y + Fragment::y(0), channel = tile.channel + lane_channel;
    origin = tile.output_offset(p, x, y) + channel;
    row_stride = i64(p.width) * (SCALE * SCALE) * p.pixel_stride;
    square_stride = SQUARE * SCALE * p.pixel_stride;
    columns_left = p.width - x, rows_left = p.height - y, channels_left = p.pixel_stride - channel;
  }

  DEVICE bool holds(int pixel, int channel) const {
    return pixel / 2 * SQUARE < columns_left && pixel % 2 < rows_left && channel < channels_left;
  }

  DEVICE i64 offset(int pixel, int channel) const {
    return origin + pixel % 2 * row_stride + pixel / 2 * square_stride + channel;
  }
};

DEVICE void multiply(const Params& p, const Tile& tile, Fragment& fragment, PatchRing& patches, WeightRing& weights) {
  const u32 first_row = warpgroup_index() * SQUARE * PATCH_PITCH;
  const int steps = (p.time_taps - tile.first_time_tap) * p.k_blocks;
  // A path around the loop would make the compiler copy the sums, and run every wgmma alone.
  __builtin_assume(steps > 0);
  fragment.pin();
#pragma unroll 1
  for (int step = 0; step < steps; step++) {
    patches.wait_until_filled();
    const Operand patch = Operand::at(patches.buffer() + first_row, PATCH_PITCH);
#pragma unroll
    for (int tap_y = 0; tap_y < TAPS; tap_y++) {
      weights.wait_until_filled();
      const Operand taps = Operand::at(weights.buffer(), 8 * ROW_BYTES);
      wgmma_begin();
#pragma unroll
      for (int tap_x = 0; tap_x < TAPS; tap_x++)
#pragma unroll
        for (int k = 0; k < ROW_BYTES; k += MMA_K * sizeof(Element))
#pragma unroll
          for (int square = 0; square < SQUARES; square++)
            wgmma(fragment.sums[square],
                  patch.shifted_by(tap_y * PATCH_PITCH + (square * SQUARE + tap_x) * ROW_BYTES + k),
                  taps.shifted_by(tap_x * TAP_BYTES + k));
      wgmma_commit();
      // This row of taps keeps the tensor cores busy while the row before it gives back its buffers.
      wgmma_wait<1>();
      if (step > 0 || tap_y > 0) weights.release_previous();
      if (step > 0 && tap_y == 0) patches.release_previous();
      weights.advance();
    }
    patches.advance();
  }
  wgmma_wait<0>();
  weights.release_previous();
  patches.release_previous();
  fragment.pin();
}

#if FLOAT_OUTPUT

static_assert(TILE_CHANNELS == 8, "fp32 output keeps wgmma's own column order, two channels to a lane");

DEVICE void start_sums(const Params& p, const Tile& tile, Fragment& fragment) {
  const float* bias = p.bias + tile.weight_tile * TILE_CHANNELS + 2 * Fragment::lane();
#pragma unroll
  for (int pixel = 0; pixel < Fragment::PIXELS; pixel++)
#pragma unroll
    for (int i = 0; i < 2; i++) fragment.sum(pixel, i) = __ldg(bias + i);
}

DEVICE void store(const Params& p, const Tile& tile, Fragment& fragment) {
  const Placement place(p, tile, 2 * Fragment::lane());
  float* output = static_cast<float*>(p.raw[tile.output_frame]);
#pragma unroll
  for (int pixel = 0; pixel < Fragment::PIXELS; pixel++)
#pragma unroll
    for (int i = 0; i < 2; i++)
      if (place.holds(pixel, i)) output[place.offset(pixel, i)] = fragment.sum(pixel, i);
}

#else

static_assert(TILE_CHANNELS % Fragment::RUN_STRIDE == 0, "each lane owns whole runs of channels");

// The residual is added first, not last: only now are there registers to keep all of its loads in flight at once.
template <bool WITH_RESIDUAL>
DEVICE void start_sums_from_bias(const Params& p, const Tile& tile, Fragment& fragment) {
  uint4 residual[Fragment::RUNS][Fragment::PIXELS] = {};
  if (WITH_RESIDUAL) {
    const Placement place(p, tile, Fragment::channel(0));
    const Element* frame = p.residual[tile.output_frame];
#pragma unroll
    for (int run = 0; run < Fragment::RUNS; run++)
#pragma unroll
      for (int pixel = 0; pixel < Fragment::PIXELS; pixel++)
        if (place.holds(pixel, run * Fragment::RUN_STRIDE))
          residual[run][pixel] = load_once(frame + place.offset(pixel, run * Fragment::RUN_STRIDE));
  }
#pragma unroll
  for (int run = 0; run < Fragment::RUNS; run++) {
    const Run bias = load_constants(p.bias + tile.weight_tile * TILE_CHANNELS + Fragment::channel(run));
#pragma unroll
    for (int pixel = 0; pixel < Fragment::PIXELS; pixel++) {
      const Run added = unpack(residual[run][pixel]);
#pragma unroll
      for (int i = 0; i < RUN; i++)
        fragment.sum(pixel, run * RUN + i) = WITH_RESIDUAL ? bias.value[i] + added.value[i] : bias.value[i];
    }
  }
}

DEVICE void start_sums(const Params& p, const Tile& tile, Fragment& fragment) {
  if (p.residual[tile.output_frame] != nullptr)
    start_sums_from_bias<true>(p, tile, fragment);
  else
    start_sums_from_bias<false>(p, tile, fragment);
}

DEVICE void store_run(Element* frame, const Placement& place, int pixel, int run, const Run& values) {
  const int channel = run * Fragment::RUN_STRIDE;
  const uint4 bits = pack(values);
  if (place.holds(pixel, channel)) *reinterpret_cast<uint4*>(frame + place.offset(pixel, channel)) = bits;
}

DEVICE void store(const Params& p, const Tile& tile, Fragment& fragment) {
  const Placement place(p, tile, Fragment::channel(0));

  if (Element* raw = static_cast<Element*>(p.raw[tile.output_frame])) {
#pragma unroll
    for (int pixel = 0; pixel < Fragment::PIXELS; pixel++)
#pragma unroll
      for (int run = 0; run < Fragment::RUNS; run++) store_run(raw, place, pixel, run, fragment.get(pixel, run));
  }

  // The host asks for this only when one tile holds all of a pixel's channels.
  if (Element* normed = p.normed[tile.output_frame]) {
    float inverse[Fragment::PIXELS];
#pragma unroll
    for (int pixel = 0; pixel < Fragment::PIXELS; pixel++) {
      float squares = 0;
#pragma unroll
      for (int run = 0; run < Fragment::RUNS; run++) squares = sum_of_squares(fragment.get(pixel, run), squares);
      inverse[pixel] = inverse_length<Fragment::LANES>(squares);
    }
#pragma unroll
    for (int run = 0; run < Fragment::RUNS; run++) {
      const Run gain = load_constants(p.gain + Fragment::channel(run));
#pragma unroll
      for (int pixel = 0; pixel < Fragment::PIXELS; pixel++)
        store_run(normed, place, pixel, run, normalise(fragment.get(pixel, run), inverse[pixel], gain, p.silu));
    }
  }
}

#endif

extern "C" __global__ void __launch_bounds__((CONSUMERS + 1) * WARPGROUP, 1)
conv_sm90(const __grid_constant__ Params p) {
  extern __shared__ char shared[];
  const u32 buffers = (u32(__cvta_generic_to_shared(shared)) + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
  const u32 barriers = buffers + PatchRing::BUFFER_BYTES + WeightRing::BUFFER_BYTES;
  PatchRing patches{buffers, barriers};
  WeightRing weights{buffers + PatchRing::BUFFER_BYTES, barriers + PatchRing::BARRIER_BYTES};

  if (threadIdx.x == 0) {
    patches.init(CONSUMERS * WARPGROUP / 32);
    weights.init(CONSUMERS * WARPGROUP / 32);
    publish_barriers_to_copy_engine();
  }
  __syncthreads();

  const int tiles = Tile::count(p);
  if (warpgroup_index() == CONSUMERS) {
    shrink_registers_to<40>();
    if (threadIdx.x == CONSUMERS * WARPGROUP)
      for (int index = blockIdx.x; index < tiles; index += gridDim.x) produce(p, Tile(p, index), patches, weights);
  } else {
    grow_registers_to<232>();
    Fragment fragment;
    for (int index = blockIdx.x; index < tiles; index += gridDim.x) {
      const Tile tile(p, index);
      start_sums(p, tile, fragment);
      multiply(p, tile, fragment, patches, weights);
      store(p, tile, fragment);
    }
  }
}
