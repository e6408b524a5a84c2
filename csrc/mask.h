// Which kernel makes a mask, and the one for masks that are larger than their scores.
#pragma once

#include "mask_cells.h"

namespace fastseg {

// An enlargement, in runs of eight pixels. Where all the coarse pixels under a run have one winner, it is the
// run's too, since no weight is negative. The other runs are listed first, so that they fill whole warps.
template <class T, int Width>
struct MaskTile {
  static constexpr int kRun = MaskJob::kRun, kRows = 16, kRuns = 16, kThreads = kRows * kRuns;
  static constexpr int kMostWinners = (kRows / 2 + 2 * MaskJob::kMostTaps) * (kRuns * kRun / 2 + 2 * MaskJob::kMostTaps);
  using Source = StoredScores<T, Width>;
  using Run = Lanes<float, kRun>;
  using Ids = Lanes<int, kRun>;
  struct Shared {
    int winners[kMostWinners], mixed[kThreads], mixed_count;
  };

  MaskPixel<Source, 0> pixel;

  FASTSEG_PIXEL int down() const { return (pixel.job.rows.size + kRows - 1) / kRows; }
  FASTSEG_PIXEL int across() const { return (pixel.job.columns.size + kRuns - 1) / kRuns; }

  // Each coarse column is blended downwards once, and then serves all eight pixels. `Rows` is the number
  // of its taps, or 0.
  template <int Rows>
  FASTSEG_PIXEL void blend(int n, int y, int run, Ids& ids) const {
    const MaskJob& job = pixel.job;
    const T* corner = job.scores.at<T>(n, job.rows.first(y), job.columns.first(run));
    const int taps = job.columns.used(run), line = job.scores.width * job.scores.pitch;
    const float* table = reinterpret_cast<const float*>(job.columns.weights) + int64_t{run} * job.columns.count * kRun;
    Run best;
    best.fill(-INFINITY);
    for (int c = 0; c < job.classes; c += Width) {
      Run sums[Width];
      FASTSEG_ROLLED
      for (int s = 0; s < taps; ++s) {
        Lanes<float, Width> column, scores;
        const T* from = corner + s * job.scores.pitch + c;
        for (int r = 0; r < (Rows ? Rows : job.rows.used(y)); ++r)
          scores.read(from + r * line), column.add(job.rows.weight(y, r), scores);
        Run weights;
        weights.read(table + s * kRun);
        column.add_products(weights, sums);
      }
      FASTSEG_UNROLL
      for (int i = 0; i < Width; ++i)
        if (c + i < job.classes) best.keep_larger(sums[i], c + i, ids);
    }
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
      if (run * kRun + x < mask.width) pixel.job.write(n, y, run * kRun + x, ids.lane[x]);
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
      for (int r = 0; r < rows.used(y) && same; ++r)
        for (int s = 0; s < runs.used(run); ++s) same &= winners[r * width + s] == id;
      Ids ids;
      if (same) ids.fill(id), write(n, y, run, ids);
      else shared.mixed[team.claim(shared.mixed_count)] = i;
    });
    team.each(shared.mixed_count, [&](int i) {
      const int y = y0 + shared.mixed[i] / kRuns, run = run0 + shared.mixed[i] % kRuns;
      Ids ids;
      if (rows.used(y) == 2) blend<2>(n, y, run, ids);
      else if (rows.used(y) == 3) blend<3>(n, y, run, ids);
      else blend<0>(n, y, run, ids);
      write(n, y, run, ids);
    });
  }
};

template <class T, int Width, class Each>
void dispatch_stored(const MaskJob& job, Each each) {
  const auto run = [&](auto pixel) { each.pixel(pixel, job.mask.batch, job.mask.height, job.mask.width); };
  const MaskTile<T, Width> tile{{job}};
  if (job.in_runs) return each.block(tile, job.mask.batch * tile.down() * tile.across());
  job.rows.count == 2 && job.columns.count == 2 ? run(MaskPixel<StoredScores<T, Width>, 2>{job}) : run(tile.pixel);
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
  job.classes > 4 ? dispatch_stored<T, 8>(job, each) : dispatch_stored<T, 4>(job, each);
}

template <class Each>
void dispatch(const MaskJob& job, Each each) {
  if constexpr (Each::kOnHost) {
    const int64_t values = int64_t{job.mask.batch} * job.mask.height * job.mask.width * 4;
    if (const MaskBand band{job}; job.for_cpu && !job.deconv.weights)
      return each.strip(band, job.mask.batch * band.bands(), values);
    if (const MaskCells cells{job}; job.for_cpu && cells.terms() <= cells.kMostTerms)
      return each.strip(cells, job.mask.batch * cells.groups(), values * cells.terms());
  }
  job.scores.type == Type::float16 ? dispatch_scores<Half>(job, each) : dispatch_scores<float>(job, each);
}

}  // namespace fastseg
