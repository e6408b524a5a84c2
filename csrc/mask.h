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
  static constexpr int kRun = 8, kMostTaps = 8;

  Image scores, mask;
  Taps rows, columns;
  Deconv deconv;
  int classes;
  bool per_class;  // one 0 or 1 for each class, set above `threshold`; otherwise the best class's id
  float threshold;
  // For an enlargement of two or more with at most kMostTaps on each axis, `columns` may describe runs of
  // kRun pixels instead of single ones, with weights of [run][tap][pixel].
  bool in_runs;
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

// An enlargement, in runs of eight pixels. Where all the coarse pixels under a run have one winner, it is the
// run's too, since no weight is negative. The other runs are listed first, so that they fill whole warps.
template <class Source>
struct MaskTile {
  static constexpr int kRun = MaskJob::kRun, kRows = 16, kRuns = 16, kThreads = kRows * kRuns;
  static constexpr int kMostWinners = (kRows / 2 + 2 * MaskJob::kMostTaps) * (kRuns * kRun / 2 + 2 * MaskJob::kMostTaps);
  using Ids = Pack<int, kRun>;
  struct Shared {
    int winners[kMostWinners], mixed[kThreads], mixed_count;
  };

  MaskPixel<Source, 0> pixel;

  FASTSEG_PIXEL int down() const { return (pixel.job.rows.size + kRows - 1) / kRows; }
  FASTSEG_PIXEL int across() const { return (pixel.job.columns.size + kRuns - 1) / kRuns; }

  // Each coarse column is blended downwards once, and then serves all eight pixels.
  FASTSEG_PIXEL Ids blend(int n, int y, int run) const {
    const MaskJob& job = pixel.job;
    const int top = job.rows.first(y), left = job.columns.first(run);
    const float* table = reinterpret_cast<const float*>(job.columns.weights) + int64_t{run} * job.columns.count * kRun;
    Ids ids{};
    float best[kRun];
    for (float& score : best) score = -INFINITY;
    for (int c = 0; c < job.classes; c += Source::lanes) {
      float sums[Source::lanes][kRun] = {};
      FASTSEG_ROLLED
      for (int s = 0; s < job.columns.count; ++s) {
        float column[Source::lanes] = {};
        for (int r = 0; r < job.rows.count; ++r) Source::add(job, n, top + r, left + s, c, job.rows.weight(y, r), column);
        const Pack<float, kRun> weights = load<kRun>(table + s * kRun);
        FASTSEG_UNROLL
        for (int i = 0; i < Source::lanes; ++i) {
          FASTSEG_LANES
          for (int x = 0; x < kRun; ++x) sums[i][x] += column[i] * weights.lane[x];
        }
      }
      FASTSEG_UNROLL
      for (int i = 0; i < Source::lanes; ++i) {
        if (c + i >= job.classes) break;
        FASTSEG_LANES
        for (int x = 0; x < kRun; ++x) {
          const bool better = sums[i][x] > best[x];
          ids.lane[x] = better ? c + i : ids.lane[x];
          best[x] = better ? sums[i][x] : best[x];
        }
      }
    }
    return ids;
  }

  FASTSEG_PIXEL void write(int n, int y, int run, const Ids& ids) const {
    const Image& mask = pixel.job.mask;
    if (mask.type == Type::uint8 && mask.width % kRun == 0) {
      Pack<uint8_t, kRun> bytes;
      FASTSEG_UNROLL
      for (int x = 0; x < kRun; ++x) bytes.lane[x] = static_cast<uint8_t>(ids.lane[x]);
      *reinterpret_cast<Pack<uint8_t, kRun>*>(mask.at<uint8_t>(n, y, run * kRun)) = bytes;
      return;
    }
    FASTSEG_UNROLL
    for (int x = 0; x < kRun; ++x)
      if (run * kRun + x < mask.width) pixel.write(n, y, run * kRun + x, ids.lane[x]);
  }

  template <class Team>
  FASTSEG_PIXEL void operator()(unsigned index, Shared& shared, Team team) const {
    const MaskJob& job = pixel.job;
    const Taps &rows = job.rows, &runs = job.columns;
    const int n = index / across() / down(), y0 = index / across() % down() * kRows, run0 = index % across() * kRuns;
    const int top = rows.first(y0), height = rows.first(least(y0 + kRows, rows.size) - 1) + rows.count - top;
    const int left = runs.first(run0), width = runs.first(least(run0 + kRuns, runs.size) - 1) + runs.count - left;
    team.each(height * width, [&](unsigned i) {
      if (i == 0) shared.mixed_count = 0;
      const int y = top + i / width, x = left + i % width;
      shared.winners[i] = pixel.best_class([&](int c, float* sum) { Source::add(job, n, y, x, c, 1, sum); });
    });
    team.each(kThreads, [&](unsigned i) {
      const int y = y0 + i / kRuns, run = run0 + i % kRuns;
      if (y >= rows.size || run >= runs.size) return;
      const int* winners = shared.winners + (rows.first(y) - top) * width + runs.first(run) - left;
      const int id = winners[0];
      bool same = true;
      for (int r = 0; r < rows.count && same; ++r)
        for (int s = 0; s < runs.count; ++s) same &= winners[r * width + s] == id;
      if (same) write(n, y, run, {{id, id, id, id, id, id, id, id}});
      else shared.mixed[team.claim(shared.mixed_count)] = i;
    });
    team.each(shared.mixed_count, [&](int i) {
      const int y = y0 + shared.mixed[i] / kRuns, run = run0 + shared.mixed[i] % kRuns;
      write(n, y, run, blend(n, y, run));
    });
  }
};

template <class Source, class Each>
void dispatch_stored(const MaskJob& job, Each each) {
  const auto run = [&](auto pixel) { each.pixel(pixel, job.mask.batch, job.mask.height, job.mask.width); };
  const MaskTile<Source> tile{{job}};
  if (job.in_runs) return each.block(tile, job.mask.batch * tile.down() * tile.across());
  job.rows.count == 2 && job.columns.count == 2 ? run(MaskPixel<Source, 2>{job}) : run(tile.pixel);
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
  job.classes > 4 ? dispatch_stored<StoredScores<T, 8>>(job, each)
                  : dispatch_stored<StoredScores<T, 4>>(job, each);
}

template <class Each>
void dispatch(const MaskJob& job, Each each) {
  job.scores.type == Type::float16 ? dispatch_scores<Half>(job, each) : dispatch_scores<float>(job, each);
}

}  // namespace fastseg
