// Coarse scores to a mask in one pass: each pixel's scores live in registers only.
#pragma once

#include "pixels.h"

namespace fastseg {

// A transposed convolution ahead of the resampling, or none if `weights` is null.
struct Deconv {
  uintptr_t weights;  // floats: [stride_y][stride_x][taps_y][taps_x][input channel][pitch]
  uintptr_t bias;     // floats: [pitch]
  int pitch, stride_y, stride_x, taps_y, taps_x, top, left;
};

struct MaskJob {
  Image scores, mask;
  Taps rows, columns;
  Deconv deconv;
  int classes;
  bool per_class;  // one 0 or 1 for each class, set above `threshold`; otherwise the best class's id
  float threshold;
};

// A source adds `weight` times the scores of `lanes` classes, from class c on, at one pixel.
template <class T, int Lanes>
struct StoredScores {
  static constexpr int lanes = Lanes;

  static FASTSEG_PIXEL int column(const MaskJob&, int index) { return index; }

  static FASTSEG_PIXEL void add(const MaskJob& job, int n, int y, int x, int c, float weight, float* sum) {
    const auto pack = load<Lanes>(job.scores.at<T>(n, y, x) + c);
    FASTSEG_LANES
    for (int i = 0; i < Lanes; ++i) sum[i] += weight * float(pack.lane[i]);
  }
};

template <class T, int Lanes>
struct DeconvolvedScores {
  static constexpr int lanes = Lanes;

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
    float value[Lanes];
    for (int i = 0; i < Lanes; ++i) value[i] = reinterpret_cast<const float*>(d.bias)[c + i];
    for (int r = 0; r < d.taps_y; ++r) {
      for (int s = 0; s < d.taps_x; ++s) {
        const int row = y / d.stride_y - d.taps_y + 1 + r, column = x / d.stride_x - d.taps_x + 1 + s;
        if (row < 0 || row >= in.height || column < 0 || column >= in.width) continue;
        const int64_t tap = (int64_t{phase} * d.taps_y + r) * d.taps_x + s;
        const float* filter = reinterpret_cast<const float*>(d.weights) + tap * in.channels * d.pitch + c;
        multiply_add(in.at<T>(n, row, column), in.channels, filter, d.pitch, value);
      }
    }
    for (int i = 0; i < Lanes; ++i) sum[i] += weight * value[i];
  }

  static FASTSEG_PIXEL void multiply_add(const T* in, int channels, const float* filter, int pitch,
                                         float* sum) {
    for (int k = 0; k < channels; k += 4) {
      const auto inputs = load<4>(in + k);
      FASTSEG_UNROLL
      for (int j = 0; j < 4; ++j) {
        if (k + j >= channels) break;
        const float input = float(inputs.lane[j]);
        const auto& weights = *reinterpret_cast<const Pack<float, Lanes>*>(filter + (k + j) * pitch);
        FASTSEG_LANES
        for (int i = 0; i < Lanes; ++i) sum[i] += input * weights.lane[i];
      }
    }
  }
};

// `Count` is the number of taps on both axes, where knowing it lets the loops unroll, or 0.
template <class Source, int Count>
struct MaskPixel {
  MaskJob job;

  FASTSEG_PIXEL void operator()(int n, int y, int index) const {
    const int x = Source::column(job, index);
    if (x >= job.mask.width) return;
    const int top = job.rows.first(y), left = job.columns.first(x);
    const int rows = Count ? Count : job.rows.count, columns = Count ? Count : job.columns.count;
    float best = -INFINITY;
    int winner = 0;
    for (int c = 0; c < job.classes; c += Source::lanes) {
      float sum[Source::lanes] = {};
      for (int r = 0; r < rows; ++r)
        for (int s = 0; s < columns; ++s)
          Source::add(job, n, top + r, left + s, c, job.rows.weight(y, r) * job.columns.weight(x, s), sum);
      FASTSEG_UNROLL
      for (int i = 0; i < Source::lanes; ++i) {
        if (c + i >= job.classes) break;
        if (job.per_class) job.mask.at<uint8_t>(n, y, x)[c + i] = sum[i] > job.threshold;
        winner = sum[i] > best ? c + i : winner;
        best = sum[i] > best ? sum[i] : best;
      }
    }
    if (job.per_class) return;
    if (job.mask.type == Type::uint8) {
      *job.mask.at<uint8_t>(n, y, x) = static_cast<uint8_t>(winner);
    } else {
      *job.mask.at<int32_t>(n, y, x) = winner;
    }
  }
};

template <class T, class Each>
void dispatch_scores(const MaskJob& job, Each each) {
  const int step = job.deconv.weights ? job.deconv.stride_x : 1;
  const int columns = (job.mask.width + step - 1) / step * step;
  const auto run = [&](auto pixel) { each(pixel, job.mask.batch, job.mask.height, columns); };
  if (job.deconv.weights) {
    if (job.deconv.pitch == 8) return run(MaskPixel<DeconvolvedScores<T, 8>, 0>{job});
    if (job.deconv.pitch == 16) return run(MaskPixel<DeconvolvedScores<T, 16>, 0>{job});
    if (job.deconv.pitch == 24) return run(MaskPixel<DeconvolvedScores<T, 24>, 0>{job});
    return run(MaskPixel<DeconvolvedScores<T, 32>, 0>{job});
  }
  const bool bilinear = job.rows.count == 2 && job.columns.count == 2;
  if (job.scores.pitch % 8 == 0)
    return bilinear ? run(MaskPixel<StoredScores<T, 8>, 2>{job}) : run(MaskPixel<StoredScores<T, 8>, 0>{job});
  return bilinear ? run(MaskPixel<StoredScores<T, 4>, 2>{job}) : run(MaskPixel<StoredScores<T, 4>, 0>{job});
}

template <class Each>
void dispatch(const MaskJob& job, Each each) {
  job.scores.type == Type::float16 ? dispatch_scores<Half>(job, each) : dispatch_scores<float>(job, each);
}

}  // namespace fastseg
