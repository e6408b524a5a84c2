// Masks on a CPU. The lanes of a vector are pixels, so that the best class needs no search across lanes.
#pragma once

#include <utility>

#include "mask_pixel.h"
#include "result.h"

namespace fastseg {

// The best classes so far of `Lanes` pixels.
template <int Lanes>
struct Leaders {
  alignas(64) float scores[Lanes];
  int ids[Lanes];

  FASTSEG_PIXEL void start(int id) {
    FASTSEG_LANES
    for (int i = 0; i < Lanes; ++i) scores[i] = -INFINITY, ids[i] = id;
  }
  template <class Score>
  FASTSEG_PIXEL void offer(int id, Score score) {
    FASTSEG_LANES
    for (int i = 0; i < Lanes; ++i) {
      const float value = score(i), best = scores[i];
      ids[i] ^= (ids[i] ^ id) & -(value > best);  // GCC would make a branch of a choice
      scores[i] = value > best ? value : best;
    }
  }
};

// A band of rows, in tiles. No weight is negative, so a class that is behind another (or behind the threshold) at
// all the coarse pixels under a tile is behind at all of the tile's own. Only the other classes are resampled.
struct MaskBand {
  static constexpr int kRows = 8, kRun = MaskJob::kCpuRun, kMostTaps = MaskJob::kMostCpuTaps;
  static constexpr int kMostCoarseRows = kRows * kMostTaps, kMostListed = 256;

  MaskJob job;

  struct Tile {
    int y, x, height, width;
    int left, coarse_height, coarse_width;  // of the coarse pixels under it; `left` is an offset into a line
    const float* lines[kMostCoarseRows];
    int sources[kRows][kMostTaps];  // each row's taps among the widened lines, and their weights
    float down[kRows][kMostTaps];
    int offsets[kRun];  // each pixel's first tap in a line, and its weights, unless the job is in runs
    float across[kMostTaps][kRun];
  };

  FASTSEG_PIXEL void place_rows(Tile& tile, int n) const {
    int newest = -1;
    for (int i = 0; i < kRows; ++i) {
      const int y = tile.y + least(i, tile.height - 1), first = job.rows.first(y), used = job.rows.used(y);
      for (int row = most(first, newest + 1); row < first + used; newest = row++)
        tile.lines[tile.coarse_height++] = job.scores.at<float>(n, row, 0);
      for (int r = 0; r < kMostTaps; ++r) {
        tile.sources[i][r] = (tile.coarse_height - 1 - (newest - first) + least(r, used - 1)) * kRun;
        tile.down[i][r] = r < used ? job.rows.weight(y, r) : 0;
      }
    }
  }

  FASTSEG_PIXEL void place_columns(Tile& tile) const {
    const Taps& taps = job.columns;
    const int index = job.in_runs ? tile.x / kRun : tile.x, left = taps.first(index);
    tile.width = least(kRun, job.mask.width - tile.x), tile.left = left * job.scores.pitch;
    tile.coarse_width = job.in_runs ? taps.used(index) : taps.first(index + tile.width - 1) + taps.count - left;
    for (int i = 0; i < kRun && !job.in_runs; ++i) {
      const int x = tile.x + least(i, tile.width - 1);
      tile.offsets[i] = (taps.first(x) - left) * job.scores.pitch;
      for (int s = 0; s < taps.count; ++s) tile.across[s][i] = taps.weight(x, s);
    }
  }

  // Calls `take(classes, count, all)` with lists of the classes that reach `bar(pixel)` at some coarse pixel.
  template <class Bar, class Take>
  FASTSEG_PIXEL void contenders(const Tile& tile, Bar bar, Take take) const {
    const int pitch = job.scores.pitch, classes = job.classes;
    int listed[kMostListed], count = 0;
    for (int first = 0; first < classes; first += kRun) {
      int reaches[kRun] = {};
      for (int r = 0; r < tile.coarse_height; ++r)
        in_fours(0, tile.coarse_width, 1, [&, line = tile.lines[r] + tile.left](auto... s) {
          const auto compare = [&](auto... pixels) {
            FASTSEG_LANES
            for (int i = 0; i < kRun; ++i) reaches[i] |= !(... & (pixels.from[i] < pixels.weight));
          };
          compare(weighted(bar(line + s * pitch), line + s * pitch + first)...);
        });
      for (int i = 0; i < least(kRun, classes - first); ++i) listed[count] = first + i, count += reaches[i];
      if (first + kRun >= classes || (first + kRun) % kMostListed == 0)
        take(listed, count, classes <= kMostListed), count = 0;
    }
  }

  // One class along each coarse row, at the tile's columns.
  template <int Width>
  FASTSEG_PIXEL void widen(const Tile& tile, int c, float* wide) const {
    const int pitch = job.scores.pitch, first = tile.left + c;
    if (job.in_runs) {
      const float* table = reinterpret_cast<const float*>(job.columns.weights) + tile.x * job.columns.count;
      for (int x = 0; x < kRun; x += Width)
        in_fours(0, tile.coarse_height, 1, [&](auto... r) {
          Lanes<float, Width> sums[sizeof...(r)], weights;
          for (int64_t s = 0; s < tile.coarse_width; ++s) {
            auto* sum = sums;
            weights.read(table + s * kRun + x), (sum++->add(tile.lines[r][first + s * pitch], weights), ...);
          }
          const auto* sum = sums;
          (sum++->write(wide + r * kRun + x), ...);
        });
      return;
    }
    for (int r = 0; r < tile.coarse_height; ++r, wide += kRun) {
      std::memset(wide, 0, kRun * sizeof(float));
      for (int s = 0; s < job.columns.count; ++s) {
        const float* from = tile.lines[r] + first + s * pitch;
        FASTSEG_LANES
        for (int i = 0; i < kRun; ++i) wide[i] += tile.across[s][i] * from[tile.offsets[i]];
      }
    }
  }

  // Calls `use(y, score)` for each row, where score(i) is the class's at the row's pixel i.
  template <int Width, class Use>
  FASTSEG_PIXEL void resample(const Tile& tile, int c, Use use) const {
    alignas(64) float wide[kMostCoarseRows * kRun];
    widen<Width>(tile, c, wide);
    const auto blend = [&](auto... taps) {
      for (int y = 0; y < kRows; ++y) {
        const auto add = [&](auto... terms) { use(y, [=](int i) { return (... + terms[i]); }); };
        add(weighted(tile.down[y][taps], wide + tile.sources[y][taps])...);
      }
    };
    job.rows.count <= 2 ? blend(0, 1) : blend(0, 1, 2, 3);
  }

  // `likely` may be any class. The nearer it is to winning, the less work there is.
  template <int Width>
  FASTSEG_PIXEL int best_classes(const Tile& tile, int n, int likely) const {
    Leaders<kRun> rows[kRows];
    bool started = false;
    contenders(tile, [=](const float* pixel) { return pixel[likely]; }, [&](const int* classes, int count, bool all) {
      const bool alone = all && count == 1;  // `likely` has no rival, and so needs no scores
      if (!std::exchange(started, true))
        for (auto& row : rows) row.start(alone ? likely : 0);
      if (alone) return;
      for (int i = 0; i < count; ++i)
        resample<Width>(tile, classes[i], [&, id = classes[i]](int y, auto score) { rows[y].offer(id, score); });
    });
    const auto write = [&](auto* mask) {
      for (int y = 0; y < tile.height; ++y, mask += job.mask.width) {
        std::remove_pointer_t<decltype(mask)> ids[kRun];
        FASTSEG_LANES
        for (int i = 0; i < kRun; ++i) ids[i] = rows[y].ids[i];
        tile.width == kRun ? std::memcpy(mask, ids, sizeof ids) : std::memcpy(mask, ids, tile.width * sizeof *ids);
      }
    };
    job.mask.type == Type::uint8 ? write(job.mask.at<uint8_t>(n, tile.y, tile.x))
                                 : write(job.mask.at<int32_t>(n, tile.y, tile.x));
    return rows[tile.height / 2].ids[tile.width - 1];
  }

  template <int Width>
  FASTSEG_PIXEL void flags(const Tile& tile, int n) const {
    const float threshold = job.threshold;
    const int classes = job.classes, height = tile.height, width = tile.width, line = job.mask.width * classes;
    contenders(tile, [=](const float*) { return threshold; }, [&](const int* listed, int count, bool) {
      for (const int* c = listed; c < listed + count; ++c) {
        uint8_t above[kRows][kRun], *mask = job.mask.at<uint8_t>(n, tile.y, tile.x) + *c;
        resample<Width>(tile, *c, [&](int y, auto score) {
          FASTSEG_LANES
          for (int i = 0; i < kRun; ++i) above[y][i] = score(i) > threshold;
        });
        for (int y = 0; y < height; ++y, mask += line) {
          if (classes == 1 && width == kRun) std::memcpy(mask, above[y], kRun);
          else for (int i = 0; i < width; ++i) mask[i * classes] = above[y][i];
        }
      }
    });
  }

  FASTSEG_PIXEL int bands() const { return (job.mask.height + kRows - 1) / kRows; }

  template <class Width>
  FASTSEG_PIXEL void operator()(Width, int index) const {
    const int n = index / bands(), y = index % bands() * kRows;
    Tile tile{y, 0, least(kRows, job.mask.height - y)};
    place_rows(tile, n);
    if (job.per_class) std::memset(job.mask.at<uint8_t>(n, y, 0), 0, tile.height * job.mask.width * job.classes);
    for (int likely = 0; tile.x < job.mask.width; tile.x += kRun) {
      place_columns(tile);
      if (job.per_class) flags<Width::value>(tile, n);
      else likely = best_classes<Width::value>(tile, n, likely);
    }
  }
};

}  // namespace fastseg
