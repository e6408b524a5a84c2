// A deconvolution's mask on a CPU. Each phase of the stride is a matrix product over a vector of coarse cells.
#pragma once

#include "mask_cpu.h"

namespace fastseg {

struct MaskCells {
  static constexpr int kCells = 16, kClasses = 8, kMostTerms = 1024;

  MaskJob job;

  // A cell is the pixels that read the same inputs. The first has the mask's corner.
  FASTSEG_PIXEL int top() const { return cell_of(job.deconv.top, job.deconv.stride_y); }
  FASTSEG_PIXEL int left() const { return cell_of(job.deconv.left, job.deconv.stride_x); }
  FASTSEG_PIXEL int height() const { return cell_of(job.deconv.top + job.mask.height - 1, job.deconv.stride_y) + 1 - top(); }
  FASTSEG_PIXEL int width() const { return cell_of(job.deconv.left + job.mask.width - 1, job.deconv.stride_x) + 1 - left(); }
  FASTSEG_PIXEL int groups() const { return (height() * width() + kCells - 1) / kCells; }
  FASTSEG_PIXEL int terms() const { return job.deconv.taps_y * job.deconv.taps_x * job.scores.channels; }
  static FASTSEG_PIXEL int cell_of(int pixel, int stride) { return (pixel - (pixel < 0 ? stride - 1 : 0)) / stride; }

  template <int Width>
  FASTSEG_PIXEL void multiply(const float* inputs, const float* filter, int c, float (&scores)[kClasses][kCells]) const {
    const int count = terms(), pitch = job.deconv.pitch;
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
    alignas(64) float inputs[kMostTerms * kCells], scores[kClasses][kCells];
    int ys[kCells], xs[kCells];  // of each cell's first pixel in the mask. Spare cells lie below it.
    for (int cell = 0; cell < kCells; ++cell) {
      const int y = top() + (first + cell) / width(), x = left() + (first + cell) % width();
      ys[cell] = y * d.stride_y - d.top, xs[cell] = x * d.stride_x - d.left;
      float* to = inputs + cell;
      for (int row = y - d.taps_y + 1; row <= y; ++row)
        for (int column = x - d.taps_x + 1; column <= x; ++column)
          for (int k = 0; k < in.channels; ++k, to += kCells) *to = in.has(row, column) ? in.at<float>(n, row, column)[k] : 0;
    }
    for (int phase = 0; phase < d.stride_y * d.stride_x; ++phase) {
      const auto each_pixel = [&, down = phase / d.stride_x, across = phase % d.stride_x](auto write) {
        for (int cell = 0; cell < kCells; ++cell)
          if (const int y = ys[cell] + down, x = xs[cell] + across; mask.has(y, x)) write(cell, y, x);
      };
      Leaders<kCells> leaders;
      leaders.start(0);
      for (int c = 0; c < classes; c += kClasses) {
        multiply<Width::value>(inputs, reinterpret_cast<const float*>(d.weights) + int64_t{phase} * terms() * d.pitch, c, scores);
        for (int i = 0; i < least(kClasses, classes - c); ++i) {
          if (!job.per_class) leaders.offer(c + i, [&](int cell) { return scores[i][cell]; });
          else each_pixel([&](int cell, int y, int x) { mask.at<uint8_t>(n, y, x)[c + i] = scores[i][cell] > job.threshold; });
        }
      }
      if (!job.per_class) each_pixel([&](int cell, int y, int x) { job.write(n, y, x, leaders.ids[cell]); });
    }
  }
};

}  // namespace fastseg
