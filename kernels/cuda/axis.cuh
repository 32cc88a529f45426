// One axis of a convolution, and what stands beyond its ends.
#pragma once

#include "basics.cuh"

enum PaddingMode : int { ZEROS, REPLICATE, REFLECT };

struct Axis {
  int input, output;  // lengths, both before upsampling
  int taps, stride, dilation;
  int padding;        // in front

  DEVICE int position(int output_index, int tap) const { return output_index * stride + tap * dilation - padding; }

  // The input that stands at `position`. Tiles overhang the output, so even a reflection has to be clamped.
  DEVICE int source(int position, PaddingMode mode) const {
    const int edge = min(max(position, 0), input - 1);
    return mode == REFLECT ? min(max(2 * edge - position, 0), input - 1) : edge;
  }

  DEVICE bool is_zero(int position, PaddingMode mode) const { return mode == ZEROS && u32(position) >= u32(input); }
};
