// A deconvolution's mask on a CPU. Each phase of the stride is a matrix product over a vector of coarse cells.
#pragma once

#include "mask_band.h"

namespace fastseg {

struct MaskCells {
  static constexpr int kCells = 16, kClasses = 8, kMostTerms = 1024;

  MaskJob job;

  // A cell is the pixels that read the same inputs.
  FASTSEG_PIXEL int row_of(int y) const { return cell_of(job.deconv.top + y, job.deconv.stride_y); }
  FASTSEG_PIXEL int column_of(int x) const { return cell_of(job.deconv.left + x, job.deconv.stride_x); }
  FASTSEG_PIXEL int height() const { return row_of(job.mask.height - 1) + 1 - row_of(0); }
  FASTSEG_PIXEL int width() const { return column_of(job.mask.width - 1) + 1 - column_of(0); }
  FASTSEG_PIXEL int groups() const { return (height() * width() + kCells - 1) / kCells; }
  FASTSEG_PIXEL int terms() const { return job.deconv.taps_y * job.deconv.taps_x * job.scores.channels; }
  static FASTSEG_PIXEL int cell_of(int pixel, int stride) { return (pixel - (pixel < 0 ? stride - 1 : 0)) / stride; }

  template <int Width>
  FASTSEG_PIXEL void multiply(const float* inputs, int phase, int c, float (&scores)[kClasses][kCells]) const {
    const int count = terms(), pitch = job.deconv.pitch;
    const float* filter = reinterpret_cast<const float*>(job.deconv.weights) + int64_t{phase} * count * pitch;
    for (int cell = 0; cell < kCells; cell += Width) {
      Lanes<float, Width> sums[kClasses], input;
      FASTSEG_UNROLL
      for (int i = 0; i < kClasses; ++i) sums[i].fill(reinterpret_cast<const float*>(job.deconv.bias)[c + i]);
      const float *from = inputs + cell, *weights = filter + c;
      for (int k = 0; k < count; ++k, from += kCells, weights += pitch) {
        input.read(from);
        FASTSEG_UNROLL
        for (int i = 0; i < kClasses; ++i) sums[i].add(weights[i], input);
      }
      FASTSEG_UNROLL
      for (int i = 0; i < kClasses; ++i) sums[i].write(scores[i] + cell);
    }
  }

  template <class Width>
  FASTSEG_PIXEL void operator()(Width, int index) const {
    const Deconv d = job.deconv;
    const Image in = job.scores, mask = job.mask;
    const int n = index / groups(), first = index % groups() * kCells, classes = job.classes;
    const float bar = job.threshold;
    alignas(64) float inputs[kMostTerms * kCells], scores[kClasses][kCells];
    int ys[kCells], xs[kCells];  // of each cell's first pixel in the mask. Spare cells lie below it.
    for (int cell = 0; cell < kCells; ++cell) {
      const int y = row_of(0) + (first + cell) / width(), x = column_of(0) + (first + cell) % width();
      ys[cell] = y * d.stride_y - d.top, xs[cell] = x * d.stride_x - d.left;
      float* to = inputs + cell;
      for (int row = y - d.taps_y + 1; row <= y; ++row)
        for (int column = x - d.taps_x + 1; column <= x; ++column)
          for (int k = 0; k < in.channels; ++k, to += kCells)
            *to = in.has(row, column) ? in.at<float>(n, row, column)[k] : 0;
    }
    for (int phase = 0; phase < d.stride_y * d.stride_x; ++phase) {
      const auto each_pixel = [&, down = phase / d.stride_x, across = phase % d.stride_x](auto write) {
        for (int cell = 0; cell < kCells; ++cell)
          if (const int y = ys[cell] + down, x = xs[cell] + across; mask.has(y, x)) write(cell, y, x);
      };
      Leaders<kCells> leaders;
      leaders.start(0);
      for (int c = 0; c < classes; c += kClasses) {
        multiply<Width::value>(inputs, phase, c, scores);
        for (int i = 0; i < least(kClasses, classes - c); ++i) {
          const auto score = [&](int cell) { return scores[i][cell]; };
          const auto flag = [&](int cell, int y, int x) { mask.at<uint8_t>(n, y, x)[c + i] = score(cell) > bar; };
          job.per_class ? each_pixel(flag) : leaders.offer(c + i, score);
        }
      }
      if (!job.per_class) each_pixel([&](int cell, int y, int x) { job.write(n, y, x, leaders.ids[cell]); });
    }
  }
};

}  // namespace fastseg
