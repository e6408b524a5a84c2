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

  FASTSEG_PIXEL void write(int n, int y, int x, int id) const {
    if (job.mask.type == Type::uint8) {
      *job.mask.at<uint8_t>(n, y, x) = static_cast<uint8_t>(id);
    } else {
      *job.mask.at<int32_t>(n, y, x) = id;
    }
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
    if (!job.per_class) write(n, y, x, winner);
  }
};

// Where all the coarse pixels that a pixel blends have one winner, it is the pixel's too, since no weight
// is negative. The others are listed first, so that they are blended side by side in full warps.
template <class Source, int Count>
struct MaskTile {
  static constexpr int kThreads = 256, kRows = 16, kColumns = 64, kMostWinners = 2 * kRows * kColumns;
  struct Shared {
    int winners[kMostWinners], mixed_count;
    uint16_t mixed[kRows * kColumns];
  };

  MaskPixel<Source, Count> pixel;

  FASTSEG_PIXEL int down() const { return (pixel.job.mask.height + kRows - 1) / kRows; }
  FASTSEG_PIXEL int across() const { return (pixel.job.mask.width + kColumns - 1) / kColumns; }

  // Whether the mask is enough of an enlargement to gain, and for a tile's winners to fit.
  bool suits() const {
    const MaskJob& job = pixel.job;
    return !job.per_class && job.mask.height >= 2 * job.scores.height && job.mask.width >= 2 * job.scores.width &&
           (kRows + pixel.rows()) * (kColumns + pixel.columns()) <= kMostWinners;
  }

  template <class Team>
  FASTSEG_PIXEL void operator()(unsigned index, Shared& shared, Team team) const {
    const MaskJob& job = pixel.job;
    const int n = index / across() / down(), y0 = index / across() % down() * kRows, x0 = index % across() * kColumns;
    const int top = job.rows.first(y0), left = job.columns.first(x0);
    const int height = job.rows.first(least(y0 + kRows, job.mask.height) - 1) + pixel.rows() - top;
    const int width = job.columns.first(least(x0 + kColumns, job.mask.width) - 1) + pixel.columns() - left;
    team.each(height * width, [&](unsigned i) {
      if (i == 0) shared.mixed_count = 0;
      const int y = top + i / width, x = left + i % width;
      shared.winners[i] = pixel.best_class([&](int c, float* sum) { Source::add(job, n, y, x, c, 1, sum); });
    });
    team.each(kRows * kColumns, [&](unsigned i) {
      const int y = y0 + i / kColumns, x = x0 + i % kColumns;
      if (!job.mask.has(y, x)) return;
      const int* winners = shared.winners + (job.rows.first(y) - top) * width + job.columns.first(x) - left;
      bool same = true;
      for (int r = 0; r < pixel.rows(); ++r)
        for (int s = 0; s < pixel.columns(); ++s) same &= winners[r * width + s] == winners[0];
      if (same) pixel.write(n, y, x, winners[0]);
      else shared.mixed[team.claim(shared.mixed_count)] = i;
    });
    team.each(shared.mixed_count,
              [&](int i) { pixel(n, y0 + shared.mixed[i] / kColumns, x0 + shared.mixed[i] % kColumns); });
  }
};

template <class Source, int Count, class Each>
void dispatch_stored(const MaskJob& job, Each each) {
  const MaskTile<Source, Count> tile{{job}};
  tile.suits() ? each.block(tile, job.mask.batch * tile.down() * tile.across())
               : each.pixel(tile.pixel, job.mask.batch, job.mask.height, job.mask.width);
}

template <class T, class Each>
void dispatch_scores(const MaskJob& job, Each each) {
  if (job.deconv.weights) {
    const int columns = (job.mask.width + job.deconv.stride_x - 1) / job.deconv.stride_x * job.deconv.stride_x;
    const auto run = [&](auto pixel) { each.pixel(pixel, job.mask.batch, job.mask.height, columns); };
    if (job.deconv.pitch == 8) return run(MaskPixel<DeconvolvedScores<T, 8>, 0>{job});
    if (job.deconv.pitch == 16) return run(MaskPixel<DeconvolvedScores<T, 16>, 0>{job});
    if (job.deconv.pitch == 24) return run(MaskPixel<DeconvolvedScores<T, 24>, 0>{job});
    return run(MaskPixel<DeconvolvedScores<T, 32>, 0>{job});
  }
  using Wide = StoredScores<T, 8>;
  using Narrow = StoredScores<T, 4>;
  const bool bilinear = job.rows.count == 2 && job.columns.count == 2;
  if (job.scores.pitch % 8 == 0) return bilinear ? dispatch_stored<Wide, 2>(job, each) : dispatch_stored<Wide, 0>(job, each);
  return bilinear ? dispatch_stored<Narrow, 2>(job, each) : dispatch_stored<Narrow, 0>(job, each);
}

template <class Each>
void dispatch(const MaskJob& job, Each each) {
  job.scores.type == Type::float16 ? dispatch_scores<Half>(job, each) : dispatch_scores<float>(job, each);
}

}  // namespace fastseg
