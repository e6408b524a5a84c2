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
    const float position = clamped((index + centre) * step - centre, 0, size - 1);
    first = static_cast<int>(position);
    second = least(first + 1, size - 1);
    weight = position - first;
  }
};

FASTSEG_PIXEL int nearest(int index, float step, float centre, int size) {
  return least(static_cast<int>((index + centre) * step), size - 1);
}

// Of two pixels side by side, and the two below them.
FASTSEG_PIXEL float bilinear(float a, float b, float c, float d, float down, float across) {
  return (a * (1 - across) + b * across) * (1 - down) + (c * (1 - across) + d * across) * down;
}

// `read(n, y, x)` gives the operand's pack at one of its pixels.
template <int Lanes, class Read>
FASTSEG_PIXEL Pack<float, Lanes> sample(const Step& step, int n, int y, int x, Read read) {
  const Image& in = step.operand;
  n = least(n, in.batch - 1), y += step.top, x += step.left;
  if (step.sampling == Sampling::nearest)
    y = nearest(y, step.step_y, step.centre, in.height), x = nearest(x, step.step_x, step.centre, in.width);
  if (step.sampling != Sampling::bilinear) return in.has(y, x) ? read(n, y, x) : Pack<float, Lanes>{};
  const Neighbours rows(y, step.step_y, step.centre, in.height), columns(x, step.step_x, step.centre, in.width);
  const auto a = read(n, rows.first, columns.first), b = read(n, rows.first, columns.second);
  const auto c = read(n, rows.second, columns.first), d = read(n, rows.second, columns.second);
  Pack<float, Lanes> blend;
  FASTSEG_UNROLL
  for (int i = 0; i < Lanes; ++i) blend.lane[i] = bilinear(a[i], b[i], c[i], d[i], rows.weight, columns.weight);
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
