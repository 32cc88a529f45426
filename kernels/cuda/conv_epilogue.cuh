// A thread's sums: how they start from bias and residual, and how they are normalised and stored.
#pragma once

#include "conv_problem.cuh"
#include "numerics.cuh"

// A thread's share of a tile, in the tensor cores' layout. `Pixels` says which pixels those are: COUNT of them, at
// (dx(i), dy(i)) from (first_x(), first_y()). Four neighbouring lanes share them. In every group of 8 GEMM columns a
// lane gets 2; the weights are packed so that its columns from 4 groups in a row are one run of 8 channels.
template <class Pixels>
struct Fragment {
  static constexpr int LANES = 4, CHANNELS = TILE_CHANNELS / LANES;
  static constexpr int RUN_STRIDE = LANES * RUN, RUNS = TILE_CHANNELS / RUN_STRIDE;
  static constexpr int NEIGHBOURS = TILE_CHANNELS % RUN_STRIDE ? 2 : RUN;
  static_assert(NEIGHBOURS == RUN || STORAGE != AS_RUNS, "a lane that owns only pairs cannot store runs");

  float sums[Pixels::COUNT / 2][TILE_CHANNELS / 2];

  DEVICE static int first_channel() { return threadIdx.x % LANES * NEIGHBOURS; }
  DEVICE static int channel_offset(int index) { return index / NEIGHBOURS * LANES * NEIGHBOURS + index % NEIGHBOURS; }

  DEVICE float& sum(int pixel, int index) { return sums[pixel / 2][index / 2 * 4 + pixel % 2 * 2 + index % 2]; }

  DEVICE Run get(int pixel, int run) {
    Run result;
#pragma unroll
    for (int i = 0; i < RUN; i++) result.value[i] = sum(pixel, run * RUN + i);
    return result;
  }

  // Where the fragment lies in an output.
  struct Placement {
    i64 offsets[Pixels::COUNT];
    int columns_left, rows_left, channels_left;
    bool starts_above;  // the first row is only there to pair with the second

    DEVICE Placement(const Geometry& g, const Tile& tile) {
      const int x = tile.x + Pixels::first_x(), y = tile.y + Pixels::first_y();
      const int channel = tile.channel + first_channel();
      // Left to itself, the compiler multiplies all this out anew for every access.
      const i64 origin = opaque(tile.output_offset(g, x, y) + channel * g.channel_stride);
      const int scale = g.scale.value;
      const i64 column = opaque(scale * g.pixel_stride), row = opaque(column * (scale * g.x.output));
#pragma unroll
      for (int i = 0; i < Pixels::COUNT; i++)
        offsets[i] = opaque(origin + Pixels::dy(i) * row + Pixels::dx(i) * column);
      columns_left = g.x.output - x, rows_left = g.y.output - y, channels_left = g.out_channels - channel;
      starts_above = ROW_PAIRS && y < 0;
    }

    DEVICE bool holds(int pixel, int channel) const {
      if (starts_above && Pixels::dy(pixel) == 0) return false;
      return Pixels::dx(pixel) < columns_left && Pixels::dy(pixel) < rows_left && channel < channels_left;
    }
  };

  DEVICE static const float* biases(const Problem& p, const Tile& tile) {
    return p.bias + tile.weight_tile * TILE_CHANNELS + first_channel();
  }

  DEVICE void start(const Problem& p, const Tile& tile) {
    if constexpr (STORAGE != AS_RUNS) {
#pragma unroll
      for (int pixel = 0; pixel < Pixels::COUNT; pixel++)
#pragma unroll
        for (int i = 0; i < CHANNELS; i++) sum(pixel, i) = __ldg(biases(p, tile) + channel_offset(i));
    } else if (const Element* residual = p.residual[tile.output_slot(p.geometry)]) {
      start_runs<true>(biases(p, tile), residual, Placement(p.geometry, tile));
    } else {
      start_from_bias(p, tile);
    }
  }

  DEVICE void start_from_bias(const Problem& p, const Tile& tile) {
    start_runs<false>(biases(p, tile), nullptr, Placement(p.geometry, tile));
  }

  // The residual is added first, not last: only now are there registers to keep all of its loads in flight at once.
  template <bool WITH_RESIDUAL>
  DEVICE void start_runs(const float* biases, const Element* frame, const Placement& place) {
    StoredRun residual[RUNS][Pixels::COUNT] = {};
    if (WITH_RESIDUAL) {
#pragma unroll
      for (int run = 0; run < RUNS; run++)
#pragma unroll
        for (int pixel = 0; pixel < Pixels::COUNT; pixel++)
          if (place.holds(pixel, run * RUN_STRIDE))
            residual[run][pixel] = load_once(frame + place.offsets[pixel] + run * RUN_STRIDE);
    }
#pragma unroll
    for (int run = 0; run < RUNS; run++) {
      const Run bias = load_constants(biases + run * RUN_STRIDE);
#pragma unroll
      for (int pixel = 0; pixel < Pixels::COUNT; pixel++) {
        const Run added = unpack(residual[run][pixel]);
#pragma unroll
        for (int i = 0; i < RUN; i++)
          sum(pixel, run * RUN + i) = WITH_RESIDUAL ? bias.value[i] + added.value[i] : bias.value[i];
      }
    }
  }

  // For sums that are under way, and leave registers for only four runs at once.
  DEVICE void add_residual(const Problem& p, const Tile& tile) {
    constexpr int AT_ONCE = 4, ALL = Pixels::COUNT * RUNS;
    const Element* frame = p.residual[tile.output_slot(p.geometry)];
#pragma unroll
    for (int first = 0; first < ALL; first += AT_ONCE) {
      const Placement place(p.geometry, tile);
      StoredRun residual[AT_ONCE];
#pragma unroll
      for (int i = first; i < min(ALL, first + AT_ONCE); i++) {
        const int pixel = i / RUNS, channel = i % RUNS * RUN_STRIDE;
        const Element* source = frame + place.offsets[pixel] + channel;
        residual[i - first] = place.holds(pixel, channel) ? load_once(source) : StoredRun{};
      }
#pragma unroll
      for (int i = first; i < min(ALL, first + AT_ONCE); i++) {
        const Run added = unpack(residual[i - first]);
#pragma unroll
        for (int j = 0; j < RUN; j++) sum(i / RUNS, i % RUNS * RUN + j) += added.value[j];
      }
      __syncwarp();
    }
  }

  DEVICE void store(const Problem& p, const Tile& tile) {
    const Geometry& g = p.geometry;
    const Placement place(g, tile);
    void* raw = p.raw[tile.output_slot(g)];
    if constexpr (STORAGE == AS_RUNS) {
      if (raw) store_raw(static_cast<Element*>(raw), place);
      // The host asks for this only when one tile holds all of a pixel's channels.
      if (Element* normed = p.normed[tile.output_slot(g)]) store_normed(p, normed, place);
    } else if constexpr (STORAGE == AS_FLOATS) {
      scatter(static_cast<float*>(raw), place, g.channel_stride, [](float value) { return value; });
    } else {
      scatter(static_cast<Element*>(raw), place, g.channel_stride, [](float value) { return to_element(value); });
    }
  }

  template <class Stored, class Convert>
  DEVICE void scatter(Stored* output, const Placement& place, i64 channel_stride, Convert convert) {
#pragma unroll
    for (int pixel = 0; pixel < Pixels::COUNT; pixel++) {
      Stored* target = output + place.offsets[pixel];
      const int channels = place.holds(pixel, 0) ? place.channels_left : 0;
#pragma unroll
      for (int i = 0; i < CHANNELS; i++) {
        if (channel_offset(i) < channels) *target = convert(sum(pixel, i));
        target += (channel_offset(i + 1) - channel_offset(i)) * channel_stride;
      }
    }
  }

  // A pixel's last run is stored whole: channels past its end have zero weights, bias, gain and shift.
  DEVICE static void store_at(Element* frame, const Placement& place, int pixel, int run, const StoredRun& stored) {
    if (place.holds(pixel, run * RUN_STRIDE))
      store_run(reinterpret_cast<StoredRun*>(frame + place.offsets[pixel] + run * RUN_STRIDE), stored);
  }

  DEVICE void store_raw(Element* frame, const Placement& place) {
#pragma unroll
    for (int pixel = 0; pixel < Pixels::COUNT; pixel++)
#pragma unroll
      for (int run = 0; run < RUNS; run++) store_at(frame, place, pixel, run, pack(get(pixel, run)));
  }

  DEVICE void store_normed(const Problem& p, Element* frame, const Placement& place) {
    float inverse[Pixels::COUNT];
#pragma unroll
    for (int pixel = 0; pixel < Pixels::COUNT; pixel++) {
      float squares = 0;
#pragma unroll
      for (int run = 0; run < RUNS; run++) squares = sum_of_squares(get(pixel, run), squares);
      inverse[pixel] = inverse_length<LANES>(squares, p.geometry.epsilon);
    }
#pragma unroll
    for (int run = 0; run < RUNS; run++) {
      const float* affine = p.affine + first_channel() + run * RUN_STRIDE;
      const Run gain = load_constants(affine), shift = WITH_SHIFT ? load_constants(affine + TILE_CHANNELS) : Run{};
#pragma unroll
      for (int pixel = 0; pixel < Pixels::COUNT; pixel++) {
        const Run normed = normalise(get(pixel, run), inverse[pixel], gain, shift, p.geometry.silu);
        store_at(frame, place, pixel, run, pack(normed, WITH_FP16_NORMED && p.geometry.fp16_normed));
      }
      // Or the compiler loads every run's constants at once, and spills sums to hold them.
      if (WITH_SHIFT) __syncwarp();
    }
  }
};
