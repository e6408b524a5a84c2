// A patch in a CPU's layout: a part of one row, small enough for the nearest cache. Every choice is made once for a
// strip or for a pixel, and the loops inside are whole vectors.
#pragma once

#include "result.h"

namespace fastseg {

// Some values of a strip. It works in whole vectors, so it spoils what follows it in `to`. That is why a strip
// has two buffers, and writes its pixels in order.
struct Run {
  static constexpr int kLanes = 16;

  const float* from;
  float* to;
  int count;

  template <class Function, class... From>
  FASTSEG_PIXEL void map(Function function, From... others) {
    const float* old = from;
    float* out = to;
    from = to;
    for (int64_t c = 0; c < count; c += kLanes) {
      FASTSEG_LANES
      for (int i = 0; i < kLanes; ++i) out[c + i] = function(old[c + i], others[c + i]...);
    }
  }

  // `make(c)` gives the values from the run's channel c on.
  template <class Make>
  FASTSEG_PIXEL void set(Make make) {
    for (int c = 0; c < count; c += kLanes) store(to + c, make(c));
  }
};

struct Strip : Place {
  using Element = float;
  static constexpr int kLanes = Run::kLanes, kValues = 2048, kMostChannels = 4096;

  int width, channels;
  float *values, *spare;

  template <class Work>
  FASTSEG_PIXEL void pixels(Work work) {
    for (int i = 0; i < width; ++i) {
      Run run{values + i * channels, spare + i * channels, channels};
      work(x + i, run);
    }
    float* const written = spare;
    spare = values, values = written;
  }
  FASTSEG_PIXEL const float* read(const float* pixel) const { return pixel + c; }
  FASTSEG_PIXEL Run whole() const { return {values, values, width * channels}; }

  // Sets each value to merge(value, the step's operand).
  template <class Merge>
  FASTSEG_PIXEL void sample(const Step& step, Merge merge) {
    const Image in = step.operand;
    const int image = least(n, in.batch - 1), left = step.left;
    const bool one = step.one_channel;
    const auto take = [&](Run& run, float v) { run.map([=](float old) { return merge(old, v); }); };
    const auto line = [&](int row) { return in.at<float>(image, row, 0) + (one ? 0 : c); };
    const float step_x = step.step_x, centre = step.centre;
    if (step.sampling == Sampling::bilinear) {
      const Neighbours rows(y + step.top, step.step_y, centre, in.height);
      const float *upper = line(rows.first), *lower = line(rows.second);
      return pixels([&](int x, Run& run) {
        const Neighbours columns(x + left, step_x, centre, in.width);
        const int first = columns.first * in.pitch, second = columns.second * in.pitch;
        const float down = rows.weight, across = columns.weight;
        if (one) return take(run, bilinear(upper[first], upper[second], lower[first], lower[second], down, across));
        run.map([=](float old, auto... corners) { return merge(old, bilinear(corners..., down, across)); },
                upper + first, upper + second, lower + first, lower + second);
      });
    }
    const bool crop = step.sampling == Sampling::crop;
    const int row = crop ? y + step.top : nearest(y + step.top, step.step_y, centre, in.height);
    if (crop && !one && in.pitch == channels && in.has(row, x + left) && in.has(row, x + left + width - 1))
      return whole().map(merge, line(row) + (x + left) * in.pitch);
    pixels([&](int x, Run& run) {
      const int column = crop ? x + left : step_x == 0 ? 0 : nearest(x + left, step_x, centre, in.width);
      if (!in.has(row, column)) return take(run, 0);
      const float* pixel = line(row) + column * in.pitch;
      one ? take(run, *pixel) : run.map(merge, pixel);
    });
  }

  FASTSEG_PIXEL void apply(const Step& step) {
    if (step.operation == Operation::add) return sample(step, [](float a, float b) { return a + b; });
    if (step.operation == Operation::mul) return sample(step, [](float a, float b) { return a * b; });
    step.activation()([&](auto function) { whole().map(function); });
  }

  FASTSEG_PIXEL void write(const Image& out) const {
    float* to = out.at<float>(n, y, x) + c;
    const int runs = out.pitch == channels ? 1 : width, count = width * channels / runs;
    for (int i = 0; i < runs; ++i) std::memcpy(to + i * out.pitch, values + i * count, count * sizeof(float));
  }
};

// Kept apart from the jobs, so that all of them share one copy of this code.
struct FinishStrip {
  const Result& result;

  template <class Width>
  FASTSEG_PIXEL void operator()(Width, Strip strip) const {
    for (int s = 0; s < result.steps.count; ++s) strip.apply(result.steps.at[s]);
    strip.write(result.image);
  }
};

// `reads` is about how many values each of the result's is made from.
template <class Job, class Each>
void in_strips(const Job& job, Each each, int reads = 1) {
  if constexpr (Each::kOnHost) {
    const Image out = job.out.image;
    const int channels = least(out.channels, Strip::kMostChannels), width = most(Strip::kValues / channels, 1);
    const int deep = (out.channels + channels - 1) / channels, across = (out.width + width - 1) / width;
    const auto work = [=, &job](auto, int index) {
      alignas(64) float buffers[2][Strip::kMostChannels + 9 * Strip::kLanes];  // not a whole number of pages apart
      const int row = index / (deep * across), x = index / deep % across * width, c = index % deep * channels;
      Strip strip{{row / out.height, row % out.height, x, c}, least(width, out.width - x),
                  least(channels, out.channels - c), buffers[0], buffers[1]};
      job.fill(strip);
      if constexpr (std::is_same_v<decltype(job.out), Result>) each.vectorised(FinishStrip{job.out}, strip);
      else strip.write(out);
    };
    const int64_t values = int64_t{job.out.pixels()} * most(out.channels, Strip::kLanes);
    each.strip(work, out.batch * out.height * across * deep, values * reads);
  }
}

}  // namespace fastseg
