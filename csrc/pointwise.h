// Copies, resizes and dense layers on a CPU, and a GPU's copy of channels.
#pragma once

#include "piece.h"
#include "strip.h"

namespace fastseg {

// The input, read as a step reads its operand.
struct ViewJob {
  Step read;
  Result out;

  FASTSEG_PIXEL void fill(Strip& strip) const { strip.sample(read, [](float, float value) { return value; }); }
};

template <class Each>
void dispatch(const ViewJob& job, Each each) { in_strips(job, each, 1 + job.out.steps.count); }

// A dense layer on images of one pixel.
struct DenseJob {
  Image in;
  Image weights;  // a pixel for each of the input's channels, and then the bias
  Result out;

  FASTSEG_PIXEL void fill(Strip& strip) const {
    const float* inputs = in.at<float>(strip.n, 0, 0);
    const auto row = [&](int i) { return strip.read(weights.at<float>(0, 0, i)); };
    strip.pixels([&](int, Run& run) {
      run.map([](float, float bias) { return bias; }, row(in.channels));
      in_fours(0, in.channels, 1, [&](auto... i) { run.map(Sum{}, weighted(inputs[i], row(i))...); });
    });
  }
};

template <class Each>
void dispatch(const DenseJob& job, Each each) { in_strips(job, each, job.in.channels); }

// A copy between any two alignments. A thread takes what lies in one aligned vector of the result.
struct ChannelsJob {
  Image in;
  Output out;
};

template <class From, class To>
struct ChannelsItem {
  static constexpr int kLanes = 16 / sizeof(To);

  ChannelsJob job;

  FASTSEG_PIXEL bool has_vectors() const { return job.out.image.pitch % kLanes == 0; }
  FASTSEG_PIXEL int lead() const { return has_vectors() ? job.out.image.data % 16 / sizeof(To) : 0; }
  FASTSEG_PIXEL int in_pixel() const { return (lead() + job.out.written + kLanes - 1) / kLanes; }

  FASTSEG_PIXEL void operator()(unsigned index) const {
    const int pixel = index / in_pixel(), c = int(index % in_pixel()) * kLanes - lead();
    const unsigned channels = job.out.image.channels, written = job.out.written;
    const From* from = job.in.at<From>(0, 0, pixel) + c;
    To* to = job.out.image.at<To>(0, 0, pixel) + c;
    Pack<From, kLanes> values{};
    const bool aligned = reinterpret_cast<uintptr_t>(from) % alignof(Pack<From, kLanes>) == 0;
    if (aligned && c >= 0 && unsigned(c) + kLanes <= channels) {
      values = load<kLanes>(from);
    } else {
      FASTSEG_UNROLL
      for (int i = 0; i < kLanes; ++i)
        if (unsigned(c + i) < channels) values.lane[i] = from[i];
    }
    Pack<To, kLanes> pack;
    bool fits = true;
    FASTSEG_UNROLL
    for (int i = 0; i < kLanes; ++i) pack.lane[i] = To(values.lane[i]), fits &= fabsf(values[i]) <= kHalfMax;
    if (sizeof(To) < sizeof(From) && !fits) job.out.note_overflow();
    if (has_vectors() && c >= 0 && unsigned(c) + kLanes <= written) return store(to, pack);
    FASTSEG_UNROLL
    for (int i = 0; i < kLanes; ++i)
      if (unsigned(c + i) < written) to[i] = pack.lane[i];
  }
};

template <class Each>
void dispatch(const ChannelsJob& job, Each each) {
  const auto run = [&](auto item) { each.item(item, job.out.pixels() * item.in_pixel()); };
  if (job.out.image.type == Type::float32) return run(ChannelsItem<float, float>{job});
  job.in.type == Type::float32 ? run(ChannelsItem<float, Half>{job}) : run(ChannelsItem<Half, Half>{job});
}

}  // namespace fastseg
