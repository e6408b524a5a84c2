// A group norm in three launches: sums over slabs of pixels, each group's statistics, and the result.
#pragma once

#include "piece.h"
#include "strip.h"

namespace fastseg {

// For each slab and channel, the sums of d and of d * d as the two pixels of a row. A value's d is its distance from
// the slab's first, so that a large mean takes no digits from the variance.
struct MomentsJob {
  static constexpr bool maximum = false;

  Image in;
  int slab;
  Output out;

  FASTSEG_PIXEL int length(int index) const { return least(slab, in.height * in.width - index * slab); }

  template <class Patch>
  FASTSEG_PIXEL void fill(Patch& patch) const {
    const auto* first = in.at<typename Patch::Element>(patch.n, 0, patch.y * slab);
    const auto pivots = patch.read(first);
    patch.pixels([&](int x, auto& run) {
      const float squares = x, plain = 1 - x;
      const auto add = [=](float sum, float pivot, auto... values) {
        return sum + (... + ((values - pivot) * ((values - pivot) * squares + plain)));
      };
      run.map([](float) { return 0.0f; });
      in_fours(patch.share, length(patch.y), patch.shares,
               [&](auto... i) { run.map(add, pivots, patch.read(first + i * in.pitch)...); });
    });
  }
};

struct GroupNormJob {
  Image in;
  Image statistics;  // FP32: each channel's mean and scale, as two pixels
  Result out;

  template <class Patch>
  FASTSEG_PIXEL void fill(Patch& patch) const {
    const auto means = patch.read(statistics.at<float>(patch.n, 0, 0));
    const auto scales = patch.read(statistics.at<float>(patch.n, 0, 1));
    patch.pixels([&](int x, auto& run) {
      run.map([](float, float value, float mean, float scale) { return (value - mean) * scale; },
              patch.read(in.at<typename Patch::Element>(patch.n, patch.y, x)), means, scales);
    });
  }
};

// One block for each group of each image. It adds in a fixed order, so results repeat exactly.
struct StatisticsJob {
  static constexpr int kThreads = 256, kFan = 16;
  struct Shared {
    double sums[kThreads], squares[kThreads];
  };

  MomentsJob moments;
  Image statistics;
  int groups;
  float eps;

  template <class Team>
  FASTSEG_PIXEL void operator()(int index, Shared& shared, Team team) const {
    const Image &in = moments.in, &sums = moments.out.image;
    const int n = index / groups, size = in.channels / groups, first = index % groups * size;
    const auto pivot = [&](int slab, int c) -> double {
      const int pixel = slab * moments.slab;
      return in.type == Type::float16 ? float(in.at<Half>(n, 0, pixel)[c]) : in.at<float>(n, 0, pixel)[c];
    };
    const double origin = pivot(0, first);
    const int terms = sums.height * size, parts = least(terms, kThreads);
    team.each(parts, [&](int part) {
      double sum = 0, square = 0;
      for (unsigned i = part; i < unsigned(terms); i += kThreads) {
        const int slab = i / size, c = first + i % size;
        const double shift = pivot(slab, c) - origin, own = sums.at<float>(n, slab, 0)[c];
        const double moved = own + shift * moments.length(slab);
        sum += moved, square += sums.at<float>(n, slab, 1)[c] + shift * (own + moved);
      }
      shared.sums[part] = sum, shared.squares[part] = square;
    });
    const auto add_up = [&](int to, int end, int step) {
      for (int i = to + step; i < end; i += step)
        shared.sums[to] += shared.sums[i], shared.squares[to] += shared.squares[i];
    };
    team.each(kFan, [&](int i) { add_up(i, parts, kFan); });
    team.each(1, [&](int) { add_up(0, least(parts, kFan), 1); });
    const double share = 1 / (double(in.height) * in.width * size), mean = shared.sums[0] * share;
    const float variance = float(shared.squares[0] * share - mean * mean);
    const float scale = 1 / sqrtf((variance < 0 ? 0 : variance) + eps);
    team.each(size, [&](int i) {
      statistics.at<float>(n, 0, 0)[first + i] = float(origin + mean), statistics.at<float>(n, 0, 1)[first + i] = scale;
    });
  }
};

template <class Each>
void dispatch(const StatisticsJob& job, Each each) {
  const MomentsJob& moments = job.moments;
  moments.out.padded ? in_shared_pieces(moments, each) : in_strips(moments, each, moments.slab);
  each.block(job, moments.in.batch * job.groups);
}

template <class Each>
void dispatch(const GroupNormJob& job, Each each) {
  job.out.padded ? in_pieces(job, each) : in_strips(job, each);
}

}  // namespace fastseg
