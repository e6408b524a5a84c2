// One step of an epilogue on a patch of sums, in place.
#pragma once

#include "patches.h"

namespace fastseg::cpu {
namespace {

FASTSEG_APART void activate(const Activation& activation, float* values, int count) {
  activation([&](auto function) FASTSEG_INLINE {
#pragma omp simd
    for (int i = 0; i < count; ++i) values[i] = function(values[i]);
  });
}

// What `sample` in steps.h reads, but with each pixel's place worked out once for all of its channels.
FASTSEG_APART void combine(const Step step, const Patch patch, float* sums, int pitch, int channel, int width) {
  const Image& in = step.operand;
  const int n = least(patch.n, in.batch - 1);
  const auto read = [&](const float* pixel, int c) FASTSEG_INLINE {
    return step.one_channel ? spread(*pixel) : get(pixel + channel + c);
  };
  const auto nearest = [&](int i, float scale, int size) FASTSEG_INLINE {
    return step.sampling == Sampling::crop ? i : least(static_cast<int>((i + step.centre) * scale), size - 1);
  };
  for (int row = 0; row < patch.rows.count; ++row) {
    const int y = patch.rows.first + row * patch.rows.step + step.top;
    // `operand(x)` gives a function of the channel.
    const auto along_row = [&](auto operand) FASTSEG_INLINE {
      float* values = sums + row * pitch * width;
      for (int i = 0; i < patch.columns.count; ++i, values += width) {
        const auto other = operand(patch.columns.first + i * patch.columns.step + step.left);
        for (int c = 0; c < width; c += kLanes)
          put(values + c, step.operation == Operation::add ? get(values + c) + other(c) : get(values + c) * other(c));
      }
    };
    if (step.sampling == Sampling::bilinear) {
      const Neighbours rows(y, step.step_y, step.centre, in.height);
      const float *upper = in.at<float>(n, rows.first, 0), *lower = in.at<float>(n, rows.second, 0);
      along_row([&](int x) FASTSEG_INLINE {
        const Neighbours columns(x, step.step_x, step.centre, in.width);
        return [&, columns](int c) FASTSEG_INLINE {
          const auto blend = [&](const float* line) FASTSEG_INLINE {
            return read(line + int64_t{columns.first} * in.pitch, c) * (1 - columns.weight) +
                   read(line + int64_t{columns.second} * in.pitch, c) * columns.weight;
          };
          return blend(upper) * (1 - rows.weight) + blend(lower) * rows.weight;
        };
      });
    } else {
      const int source_y = nearest(y, step.step_y, in.height);
      along_row([&](int x) FASTSEG_INLINE {
        const int source_x = nearest(x, step.step_x, in.width);
        const float* pixel = in.has(source_y, source_x) ? in.at<float>(n, source_y, source_x) : nullptr;
        return [&, pixel](int c) FASTSEG_INLINE { return pixel ? read(pixel, c) : Vector{}; };
      });
    }
  }
}

}  // namespace
}  // namespace fastseg::cpu
