// Coarse scores to a mask in one pass: each pixel's scores live in registers only.
#pragma once

#include "lanes.h"

namespace fastseg {

// A transposed convolution ahead of the resampling, or none if `weights` is null.
struct Deconv {
  uintptr_t weights;  // floats: [stride_y][stride_x][taps_y][taps_x][input channel][pitch]
  uintptr_t bias;     // floats: [pitch]
  int pitch, stride_y, stride_x, taps_y, taps_x, top, left;
};

struct MaskJob {
  static constexpr int kRun = 8, kMostTaps = 8, kCpuRun = 16, kMostCpuTaps = 4;

  Image scores, mask;
  Taps rows, columns;
  Deconv deconv;
  int classes;
  bool per_class;  // one 0 or 1 for each class, set above `threshold`; otherwise the best class's id
  float threshold;
  // For an enlargement of two or more with at most kMostTaps on each axis, `columns` may describe runs of
  // kRun pixels instead of single ones, with weights of [run][tap][pixel].
  bool in_runs;
  // For a CPU's kernels, on FP32 scores. Runs then have kCpuRun pixels and any taps, rows and single columns have at
  // most kMostCpuTaps, and a deconvolution is not resampled.
  bool for_cpu;

  FASTSEG_PIXEL void write(int n, int y, int x, int id) const {
    if (mask.type == Type::uint8) *mask.at<uint8_t>(n, y, x) = static_cast<uint8_t>(id);
    else *mask.at<int32_t>(n, y, x) = id;
  }
};

// A source adds `weight` times the scores of `lanes` classes, from class c on, at one pixel.
template <class T, int Width>
struct StoredScores {
  static constexpr int lanes = Width;

  static FASTSEG_PIXEL int column(const MaskJob&, int index) { return index; }

  static FASTSEG_PIXEL void add(const MaskJob& job, int n, int y, int x, int c, float weight, float* sum) {
    Lanes<float, Width> scores;
    scores.read(job.scores.at<T>(n, y, x) + c);
    FASTSEG_UNROLL
    for (int i = 0; i < Width; ++i) sum[i] += weight * scores.lane[i];
  }
};

template <class T, int Width>
struct DeconvolvedScores {
  static constexpr int lanes = Width;

  // Neighbouring threads take columns one stride apart, because those use the same weights.
  static FASTSEG_PIXEL int column(const MaskJob& job, int index) {
    const int cells = (job.mask.width + job.deconv.stride_x - 1) / job.deconv.stride_x;
    return index % cells * job.deconv.stride_x + index / cells;
  }

  static FASTSEG_PIXEL void add(const MaskJob& job, int n, int y, int x, int c, float weight, float* sum) {
    const Deconv& d = job.deconv;
    const Image& in = job.scores;
    y += d.top, x += d.left;
    const int phase = y % d.stride_y * d.stride_x + x % d.stride_x;
    float value[Width];
    for (int i = 0; i < Width; ++i) value[i] = reinterpret_cast<const float*>(d.bias)[c + i];
    for (int r = 0; r < d.taps_y; ++r) {
      for (int s = 0; s < d.taps_x; ++s) {
        const int row = y / d.stride_y - d.taps_y + 1 + r, column = x / d.stride_x - d.taps_x + 1 + s;
        if (row < 0 || row >= in.height || column < 0 || column >= in.width) continue;
        const int64_t tap = (int64_t{phase} * d.taps_y + r) * d.taps_x + s;
        const float* filter = reinterpret_cast<const float*>(d.weights) + tap * in.channels * d.pitch + c;
        multiply_add(in.at<T>(n, row, column), in.channels, filter, d.pitch, value);
      }
    }
    for (int i = 0; i < Width; ++i) sum[i] += weight * value[i];
  }

  static FASTSEG_PIXEL void multiply_add(const T* in, int channels, const float* filter, int pitch,
                                         float* sum) {
    for (int k = 0; k < channels; k += 4) {
      const auto inputs = load<4>(in + k);
      FASTSEG_UNROLL
      for (int j = 0; j < 4; ++j) {
        if (k + j >= channels) break;
        const float input = float(inputs.lane[j]);
        const auto& weights = *reinterpret_cast<const Pack<float, Width>*>(filter + (k + j) * pitch);
        FASTSEG_LANES
        for (int i = 0; i < Width; ++i) sum[i] += input * weights.lane[i];
      }
    }
  }
};

// `Count` is the number of taps on both axes, where knowing it lets the loops unroll, or 0.
template <class Source, int Count>
struct MaskPixel {
  MaskJob job;

  FASTSEG_PIXEL int rows() const { return Count ? Count : job.rows.count; }
  FASTSEG_PIXEL int columns() const { return Count ? Count : job.columns.count; }

  // `add(c, sum)` adds the scores from class c on. `flags`, unless it is null, gets each class's 0 or 1.
  template <class Add>
  FASTSEG_PIXEL int best_class(Add add, uint8_t* flags = nullptr) const {
    float best = -INFINITY;
    int winner = 0;
    for (int c = 0; c < job.classes; c += Source::lanes) {
      float sum[Source::lanes] = {};
      add(c, sum);
      FASTSEG_UNROLL
      for (int i = 0; i < Source::lanes; ++i) {
        if (c + i >= job.classes) break;
        if (flags) flags[c + i] = sum[i] > job.threshold;
        winner = sum[i] > best ? c + i : winner;
        best = sum[i] > best ? sum[i] : best;
      }
    }
    return winner;
  }

  FASTSEG_PIXEL void operator()(int n, int y, int index) const {
    const int x = Source::column(job, index);
    if (x >= job.mask.width) return;
    const int top = job.rows.first(y), left = job.columns.first(x);
    const auto blend = [&](int c, float* sum) {
      for (int r = 0; r < rows(); ++r)
        for (int s = 0; s < columns(); ++s)
          Source::add(job, n, top + r, left + s, c, job.rows.weight(y, r) * job.columns.weight(x, s), sum);
    };
    const int winner = best_class(blend, job.per_class ? job.mask.at<uint8_t>(n, y, x) : nullptr);
    if (!job.per_class) job.write(n, y, x, winner);
  }
};

}  // namespace fastseg
