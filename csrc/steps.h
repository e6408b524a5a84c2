// An epilogue as data: the steps that kernels/epilogue.py compiles in, read at run time.
#pragma once

#include "activations.h"

namespace fastseg {

// Where a step reads its operand for the pixel (y, x). `crop` reads (y + top, x + left), and zero outside.
// The others scale that position, taken `centre` into the pixel, by the step. A step of 0 broadcasts.
enum class Sampling { crop, nearest, bilinear };

struct Step {
  Operation operation;
  Image operand;
  bool one_channel;  // the operand's first channel serves every channel
  Sampling sampling;
  int top, left;
  float step_y, step_x, centre;
  float first, second;  // of an activation

  FASTSEG_PIXEL bool has_operand() const { return operation == Operation::add || operation == Operation::mul; }
  FASTSEG_PIXEL Activation activation() const { return {operation, first, second}; }
};

template <int Most>
struct Steps {
  int count;
  Step at[Most];
};

// The two source pixels along one axis, and the weight of the second.
struct Neighbours {
  int first, second;
  float weight;

  FASTSEG_PIXEL Neighbours(int index, float step, float centre, int size) {
    const float position = fmaxf((index + centre) * step - centre, 0.0f);
    first = least(static_cast<int>(position), size - 1);
    second = least(first + 1, size - 1);
    weight = fminf(position - first, 1.0f);
  }
};

// `read(n, y, x)` gives the operand's pack at one of its pixels.
template <int Lanes, class Read>
FASTSEG_PIXEL Pack<float, Lanes> sample(const Step& step, int n, int y, int x, Read read) {
  const Image& in = step.operand;
  n = least(n, in.batch - 1), y += step.top, x += step.left;
  if (step.sampling == Sampling::nearest) {
    y = least(static_cast<int>((y + step.centre) * step.step_y), in.height - 1);
    x = least(static_cast<int>((x + step.centre) * step.step_x), in.width - 1);
  }
  if (step.sampling != Sampling::bilinear) return in.has(y, x) ? read(n, y, x) : Pack<float, Lanes>{};
  const Neighbours rows(y, step.step_y, step.centre, in.height), columns(x, step.step_x, step.centre, in.width);
  const auto a = read(n, rows.first, columns.first), b = read(n, rows.first, columns.second);
  const auto c = read(n, rows.second, columns.first), d = read(n, rows.second, columns.second);
  Pack<float, Lanes> blend;
  FASTSEG_UNROLL
  for (int i = 0; i < Lanes; ++i) {
    const float upper = a.lane[i] * (1 - columns.weight) + b.lane[i] * columns.weight;
    const float lower = c.lane[i] * (1 - columns.weight) + d.lane[i] * columns.weight;
    blend.lane[i] = upper * (1 - rows.weight) + lower * rows.weight;
  }
  return blend;
}

// `operand(step)` gives the pack that an add or a mul takes.
template <int Lanes, int Most, class Operand>
FASTSEG_PIXEL void apply(const Steps<Most>& steps, Pack<float, Lanes>& value, Operand operand) {
  const auto each = [&](auto change) {
    FASTSEG_UNROLL
    for (int i = 0; i < Lanes; ++i) value.lane[i] = change(value.lane[i], i);
  };
  FASTSEG_ROLLED
  for (int s = 0; s < steps.count; ++s) {
    const Step& step = steps.at[s];
    if (step.has_operand()) {
      const Pack<float, Lanes> other = operand(step);
      const bool add = step.operation == Operation::add;
      each([&](float v, int i) { return add ? v + other.lane[i] : v * other.lane[i]; });
    } else {
      step.activation()([&](auto function) { each([&](float v, int) { return function(v); }); });
    }
  }
}

}  // namespace fastseg
