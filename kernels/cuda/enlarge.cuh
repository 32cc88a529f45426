// How the shortcut around an upsampling reads the small frame; see enlarge.py.
#pragma once

#include "basics.cuh"

struct SmallFrame {
  const StoredRun* pixels;
  i64 row_stride;  // in runs
  u32 runs;        // per pixel, padding included
  int halves;      // 1 if the large frame has half the channels, 0 if it has as many

  // One run of the large frame's channels, for the upper and the lower row of a pixel's square.
  DEVICE void spread(u32 y, u32 x, u32 run, StoredRun (&rows)[2]) const {
    const StoredRun* pixel = pixels + y * row_stride + x * runs;
    if (halves) {
      const StoredRun first = load_run(pixel + 2 * run);
      const StoredRun second = 2 * run + 1 < runs ? load_run(pixel + 2 * run + 1) : StoredRun{};
#pragma unroll
      for (int i = 0; i < 2 * RUN; i++) rows[i % 2].element[i / 2] = (i < RUN ? first : second).element[i % RUN];
    } else {
      rows[0] = rows[1] = load_run(pixel + run);
    }
  }
};
