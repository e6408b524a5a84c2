// Several small one-channel layers in one block, with the values between them in shared memory if they fit.
#pragma once

#include "steps.h"

namespace fastseg {

struct alignas(16) Tap {
  int down, across, channel;
  float weight;
};

// A map among a pyramid's values is an Image whose `data` is its offset there.
struct Layer {
  static constexpr int kMostSteps = 3;

  bool from_input;  // otherwise from `in`, which is among the values, as are `out` and the steps' operands
  Image in, out;
  int stride_y, stride_x, first_tap, taps;
  bool maximum;  // of the taps, instead of their weighted sum
  float bias;
  Steps<kMostSteps> steps;
};

struct PyramidJob {
  static constexpr int kMostLayers = 10, kMostTaps = 256, kMostValues = 10240;

  Image in, out;
  uintptr_t scratch;  // `value_count` floats for each image, if that is more than shared memory holds
  int value_count;
  uintptr_t taps;
  int tap_count, layer_count;
  Layer layers[kMostLayers];
  uintptr_t overflow;  // an int that is set if a value does not fit FP16, or null
};

template <class T, bool InShared>
struct PyramidBlock {
  static constexpr int kThreads = 1024;
  struct Shared {
    Tap taps[PyramidJob::kMostTaps];
    float values[InShared ? PyramidJob::kMostValues : 1];
  };

  PyramidJob job;

  template <class Read>
  static FASTSEG_PIXEL float combine(const Layer& layer, const Image& in, const Tap* taps, int y, int x, Read read) {
    constexpr int kAtOnce = 8;  // loads in flight
    const float neutral = layer.maximum ? -INFINITY : 0;
    float result = layer.maximum ? neutral : layer.bias;
    FASTSEG_ROLLED
    for (int first = 0; first < layer.taps; first += kAtOnce) {
      float values[kAtOnce];
      FASTSEG_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        const Tap tap = taps[layer.first_tap + least(first + i, layer.taps - 1)];
        const int row = y * layer.stride_y + tap.down, column = x * layer.stride_x + tap.across;
        const float value = read(most(0, least(row, in.height - 1)), most(0, least(column, in.width - 1)), tap.channel);
        values[i] = first + i < layer.taps && in.has(row, column) ? tap.weight * value : neutral;
      }
      FASTSEG_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        const float v = values[i];
        result = !layer.maximum ? result + v : v > result || v != v ? v : result;
      }
    }
    return result;
  }

  template <class Team>
  FASTSEG_PIXEL void operator()(int n, Shared& shared, Team team) const {
    float* values = InShared ? shared.values : reinterpret_cast<float*>(job.scratch) + int64_t{n} * job.value_count;
    const auto at = [&](const Image& map, int y, int x) -> float& { return values[int(map.data) + y * map.width + x]; };
    team.each(job.tap_count, [&](int i) { shared.taps[i] = reinterpret_cast<const Tap*>(job.taps)[i]; });
    for (int l = 0; l < job.layer_count; ++l) {
      const Layer& layer = job.layers[l];
      team.each(layer.out.height * layer.out.width, [&](unsigned i) {
        const int y = i / layer.out.width, x = i % layer.out.width;
        const auto input = [&](int row, int column, int c) { return float(job.in.at<T>(n, row, column)[c]); };
        const auto earlier = [&](int row, int column, int) { return at(layer.in, row, column); };
        Pack<float, 1> value{{layer.from_input ? combine(layer, job.in, shared.taps, y, x, input)
                                              : combine(layer, layer.in, shared.taps, y, x, earlier)}};
        apply(layer.steps, value, [&](const Step& step) {
          return sample<1>(step, 0, y, x, [&](int, int row, int column) {
            return Pack<float, 1>{{at(step.operand, row, column)}};
          });
        });
        at(layer.out, y, x) = value.lane[0];
        if (l + 1 < job.layer_count) return;
        if (job.overflow && !(fabsf(value.lane[0]) <= kHalfMax)) *reinterpret_cast<int*>(job.overflow) = 1;
        *reinterpret_cast<Pack<T, 4>*>(job.out.at<T>(n, y, x)) = {{T(value.lane[0]), T(0.0f), T(0.0f), T(0.0f)}};
      });
    }
  }
};

template <class Each>
void dispatch(const PyramidJob& job, Each each) {
  const auto run = [&](auto block) { each.block(block, job.out.batch); };
  const bool fits = job.value_count <= PyramidJob::kMostValues;
  if (job.out.type == Type::float16) return fits ? run(PyramidBlock<Half, true>{job}) : run(PyramidBlock<Half, false>{job});
  return fits ? run(PyramidBlock<float, true>{job}) : run(PyramidBlock<float, false>{job});
}

}  // namespace fastseg
