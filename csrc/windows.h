// Layers that move a window over their input: pools, long resizes, padding, and unpooling.
#pragma once

#include "piece.h"
#include "strip.h"

namespace fastseg {

// The weighted sum, or the largest, of the pixels that two tables of taps name.
struct WindowJob {
  Image in;
  Taps rows, columns;
  int dilation_y, dilation_x;
  bool maximum;
  bool shared;  // whether a GPU's threads share each window
  Result out;

  struct Side {
    int taps, stride;
    const float* weights;
  };

  static FASTSEG_PIXEL Side side(const Taps& taps, int i, int stride) {
    return {taps.used(i), stride, reinterpret_cast<const float*>(taps.weights) + int64_t{i} * taps.count};
  }

  template <bool Maximum, class Patch>
  FASTSEG_PIXEL void gather(Patch& patch) const {
    const auto* line = in.at<typename Patch::Element>(patch.n, rows.first(patch.y), 0);
    const Side down = side(rows, patch.y, dilation_y * in.width * in.pitch);
    const bool tall = rows.count > columns.count;
    patch.whole().map([](float) { return Maximum ? -INFINITY : 0; });
    patch.pixels([&](int x, auto& run) {
      const Side across = side(columns, x, dilation_x * in.pitch);
      const Side outer = tall ? across : down, inner = tall ? down : across;
      const auto* from = line + columns.first(x) * in.pitch;
      if (outer.taps * inner.taps == 0) run.map(Sum{});
      FASTSEG_ROLLED
      for (int o = 0; o < outer.taps; ++o, from += outer.stride)
        in_fours(patch.share, inner.taps, patch.shares, [&](auto... i) {
          if constexpr (Maximum) run.map(Largest{}, patch.read(from + i * inner.stride)...);
          else run.map(Sum{}, weighted(outer.weights[o] * inner.weights[i], patch.read(from + i * inner.stride))...);
        });
    });
  }

  template <class Patch>
  FASTSEG_PIXEL void fill(Patch& patch) const { maximum ? gather<true>(patch) : gather<false>(patch); }
};

template <class Each>
void dispatch(const WindowJob& job, Each each) {
  if (!job.out.padded) return in_strips(job, each, job.rows.count * job.columns.count);
  job.shared ? in_shared_pieces(job, each) : in_pieces(job, each);
}

struct Window {
  int height, width, stride_y, stride_x, top, left;
};

// Which pixel of each window is the first of its largest.
struct WinnersJob {
  Image in;
  Window window;
  Output out;

  template <class Patch>
  FASTSEG_PIXEL void fill(Patch& patch) const {
    constexpr int kLanes = Patch::kLanes;
    const int top = patch.y * window.stride_y - window.top;
    patch.pixels([&](int x, auto& run) {
      const int left = x * window.stride_x - window.left;
      run.set([&](int c) {
        Pack<float, kLanes> best, winner{};
        for (float& value : best.lane) value = -INFINITY;
        for (int r = most(-top, 0); r < least(window.height, in.height - top); ++r)
          for (int s = most(-left, 0); s < least(window.width, in.width - left); ++s) {
            const auto values = patch.read(in.at<typename Patch::Element>(patch.n, top + r, left + s) + c);
            const float index = r * window.width + s;
            FASTSEG_LANES
            for (int i = 0; i < kLanes; ++i) {
              const float value = values[i], old = best.lane[i];
              const bool wins = !(value <= old) & (old == old);
              best.lane[i] = wins ? value : old, winner.lane[i] = wins ? index : winner.lane[i];
            }
          }
        return winner;
      });
    });
  }
};

template <class Each>
void dispatch(const WinnersJob& job, Each each) {
  job.out.padded ? in_pieces(job, each) : in_strips(job, each, job.window.height * job.window.width);
}

// Each pixel asks whether it won its window, so a winner is only ever compared, and is never an address.
struct UnpoolJob {
  Image in, winners;
  Window window;
  int height, width;  // of the picture that was pooled
  Output out;

  template <class Patch>
  FASTSEG_PIXEL void fill(Patch& patch) const {
    using T = typename Patch::Element;
    patch.pixels([&](int x, auto& run) {
      const unsigned offset = patch.y * out.image.width + x;
      const bool same = width == out.image.width;
      const int row = same ? patch.y : offset / width, column = same ? x : offset % width;
      const int down = least(unsigned(row + window.top) / window.stride_y, in.height - 1);
      const int across = least(unsigned(column + window.left) / window.stride_x, in.width - 1);
      const int r = row + window.top - down * window.stride_y, s = column + window.left - across * window.stride_x;
      const float index = row < height && r < window.height && s < window.width ? r * window.width + s : NAN;
      run.map([=](float, float value, float winner) { return winner == index ? value : 0; },
              patch.read(in.at<T>(patch.n, down, across)), patch.read(winners.at<T>(patch.n, down, across)));
    });
  }
};

template <class Each>
void dispatch(const UnpoolJob& job, Each each) {
  job.out.padded ? in_pieces(job, each) : in_strips(job, each);
}

}  // namespace fastseg
