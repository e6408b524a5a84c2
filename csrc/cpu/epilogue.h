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
template <int Vectors>
FASTSEG_APART void combine(const Step step, const Patch patch, float* sums, int pitch, int channel) {
  const Image& in = step.operand;
  const int n = least(patch.n, in.batch - 1), top = patch.rows.first + step.top, left = patch.columns.first + step.left;
  const auto read = [&](const float* pixel, int c)
                        FASTSEG_INLINE { return step.one_channel ? spread(*pixel) : get(pixel + channel + c); };
  const auto apply = [&](int row, int column, auto operand) FASTSEG_INLINE {
    float* values = sums + (row * pitch + column) * Vectors * kLanes;
    each<Vectors>([&](int, int c) FASTSEG_INLINE {
      const Vector value = get(values + c), other = operand(c);
      put(values + c, step.operation == Operation::add ? value + other : value * other);
    });
  };
  const auto place = [&](int i, float scale, int size) FASTSEG_INLINE {
    return step.sampling == Sampling::crop ? i : nearest(i, scale, step.centre, size);
  };
  // A few columns at a time, whose places serve every row.
  constexpr int kColumns = 12;
  for (int first = 0; first < patch.columns.count; first += kColumns) {
    const int count = least(kColumns, patch.columns.count - first);
    int64_t lefts[kColumns], rights[kColumns];
    float weights[kColumns];
    for (int i = 0, x = left + first * patch.columns.step; i < count; ++i, x += patch.columns.step) {
      if (step.sampling == Sampling::bilinear) {
        const Neighbours columns(x, step.step_x, step.centre, in.width);
        lefts[i] = int64_t{columns.first} * in.pitch, rights[i] = int64_t{columns.second} * in.pitch,
        weights[i] = columns.weight;
      } else {
        const int source = place(x, step.step_x, in.width);
        lefts[i] = in.has(0, source) ? int64_t{source} * in.pitch : -1;
      }
    }
    for (int row = 0, y = top; row < patch.rows.count; ++row, y += patch.rows.step) {
      if (step.sampling == Sampling::bilinear) {
        const Neighbours rows(y, step.step_y, step.centre, in.height);
        const float *upper = in.at<float>(n, rows.first, 0), *lower = in.at<float>(n, rows.second, 0);
        for (int i = 0; i < count; ++i) {
          apply(row, first + i, [&](int c) FASTSEG_INLINE {
            const auto blend = [&](const float* line) FASTSEG_INLINE {
              return read(line + lefts[i], c) * (1 - weights[i]) + read(line + rights[i], c) * weights[i];
            };
            return blend(upper) * (1 - rows.weight) + blend(lower) * rows.weight;
          });
        }
      } else {
        const int source = place(y, step.step_y, in.height);
        const float* line = in.has(source, 0) ? in.at<float>(n, source, 0) : nullptr;
        for (int i = 0; i < count; ++i)
          apply(row, first + i,
                [&](int c) FASTSEG_INLINE { return line && lefts[i] >= 0 ? read(line + lefts[i], c) : Vector{}; });
      }
    }
  }
}

}  // namespace
}  // namespace fastseg::cpu
