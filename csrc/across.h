// Functions of each pixel's channels. Each finds a centre, then a sum of terms about it, and scales by that sum.
#pragma once

#include "piece.h"
#include "strip.h"

namespace fastseg {

enum class Across { softmax, log_softmax, layer_norm };

struct AcrossJob {
  Image in;
  Across kind;
  float eps;
  Result out;

  // The centre is the channels' mean for a layer norm, and otherwise their largest.
  FASTSEG_PIXEL bool is_norm() const { return kind == Across::layer_norm; }
  FASTSEG_PIXEL float scale(float sum) const {
    return is_norm() ? 1 / sqrtf(sum / in.channels + eps) : kind == Across::softmax ? 1 / sum : 1;
  }
  FASTSEG_PIXEL float shift(float sum) const { return kind == Across::log_softmax ? -logf(sum) : 0; }

  // The strip holds all of its pixels' channels.
  FASTSEG_PIXEL void fill(Strip& strip) const {
    constexpr int kLanes = Strip::kLanes;
    const int count = strip.channels;
    const auto reduce = [count](const float* from, float neutral, auto join, auto term) {
      float parts[kLanes];
      for (float& part : parts) part = neutral;
      for (int c = 0; c < count; c += kLanes) {
        FASTSEG_LANES
        for (int i = 0; i < kLanes; ++i) {
          const float value = term(from[int64_t{c} + i]);
          parts[i] = join(parts[i], i < count - c ? value : neutral);
        }
      }
      FASTSEG_LANES
      for (int i = 0; i < 4; ++i) parts[i] = join(join(parts[i], parts[i + 4]), join(parts[i + 8], parts[i + 12]));
      return join(join(parts[0], parts[1]), join(parts[2], parts[3]));
    };
    const auto same = [](float v) { return v; };
    const auto larger = [](float a, float b) { return a > b ? a : b; };
    strip.pixels([&](int x, Run& run) {
      const float* from = in.at<float>(strip.n, strip.y, x);
      const float centre = is_norm() ? reduce(from, 0, Sum{}, same) / count : reduce(from, -INFINITY, larger, same);
      run.map([=](float, float v) { return v - centre; }, from);
    });
    if (kind == Across::softmax) strip.whole().map([](float v) { return exponential(v); });
    strip.pixels([&](int, Run& run) {
      const float sum = is_norm()                 ? reduce(run.from, 0, Sum{}, [](float v) { return v * v; })
                        : kind == Across::softmax ? reduce(run.from, 0, Sum{}, same)
                                                  : reduce(run.from, 0, Sum{}, [](float v) { return exponential(v); });
      const float times = scale(sum), plus = shift(sum);
      run.map([=](float v) { return v * times + plus; });
    });
  }
};

// `sharers` neighbouring threads take each pixel. Its second and third reading come from the nearest cache.
template <class Patch>
struct AcrossBlock {
  static constexpr int kThreads = 256;
  struct Shared {
    float centres[kThreads], sums[kThreads];
  };

  AcrossJob job;
  int sharers;

  FASTSEG_PIXEL int pixels() const { return kThreads / sharers; }

  template <class Team>
  FASTSEG_PIXEL void operator()(int block, Shared& shared, Team team) const {
    constexpr int kLanes = Patch::kLanes;
    const int first = block * pixels(), threads = least(pixels(), job.out.pixels() - first) * sharers;
    const int channels = job.in.channels;
    const bool norm = job.is_norm();
    const auto pixel = [&](unsigned i) { return job.in.at<typename Patch::Element>(0, 0, first + i / sharers); };
    const auto each_value = [&](unsigned i, auto take) {
      for (int c = i % sharers * kLanes; c < channels; c += sharers * kLanes) {
        const auto values = load<kLanes>(pixel(i) + c);
        FASTSEG_UNROLL
        for (int lane = 0; lane < kLanes; ++lane)
          if (c + lane < channels) take(values[lane]);
      }
    };
    const auto joined = [&](const float* parts, unsigned i, bool add) {
      parts += i - i % sharers;
      float all = parts[0];
      FASTSEG_ROLLED
      for (int part = 1; part < sharers; ++part) all = add ? all + parts[part] : fmaxf(all, parts[part]);
      return all;
    };
    const auto centre_of = [&](int i) { return joined(shared.centres, i, norm) / (norm ? channels : 1); };
    team.each(threads, [&](int i) {
      float part = norm ? 0 : -INFINITY;
      each_value(i, [&](float v) { part = norm ? part + v : fmaxf(part, v); });
      shared.centres[i] = part;
    });
    team.each(threads, [&](int i) {
      const float centre = centre_of(i);
      float part = 0;
      each_value(i, [&](float v) { part += norm ? (v - centre) * (v - centre) : exponential(v - centre); });
      shared.sums[i] = part;
    });
    team.each(threads, [&](unsigned i) {
      const float centre = centre_of(i), sum = joined(shared.sums, i, true);
      const float times = job.scale(sum), plus = job.shift(sum);
      const bool raised = job.kind == Across::softmax;
      const auto result = [=](float, float v) {
        return (raised ? exponential(v - centre) : v - centre) * times + plus;
      };
      Patch piece = Patch::of(job.out, first + i / sharers, i % sharers * kLanes);
      FASTSEG_ROLLED
      for (; piece.c < job.out.written; piece.c += sharers * kLanes) {
        if (piece.c < channels) piece.map(result, piece.read(pixel(i)));
        piece.finish(job.out);
      }
    });
  }
};

template <class Each>
void dispatch(const AcrossJob& job, Each each) {
  if (!job.out.padded) return in_strips(job, each, 4);
  with_piece(job.in, [&](auto piece) {
    const int pieces = piece.in_pixel(job.out);
    const AcrossBlock<decltype(piece)> block{job, least(most(pieces / 4, least(pieces, 8)), 32)};
    each.block(block, (job.out.pixels() + block.pixels() - 1) / block.pixels());
  });
}

}  // namespace fastseg
