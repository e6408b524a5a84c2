// Functions of one value. Each keeps a NaN, and has no branch or call on the host, so that loops vectorise.
#pragma once

#include "pixels.h"

namespace fastseg {

enum class Operation {
  add, mul,  // of an epilogue's steps; the rest are activations
  relu, clamp, leaky_relu, hardsigmoid, hardswish, sigmoid, silu, tanh, elu, gelu, gelu_tanh, mish,
};

FASTSEG_PIXEL float clamped(float v, float low, float high) {
  v = v < low ? low : v;
  return v > high ? high : v;
}

// e^v = 2^k * e^r, with |r| <= ln(2) / 2 and e^r from its Taylor series.
FASTSEG_PIXEL float exponential(float v) {
#ifdef __CUDA_ARCH__
  return __expf(v);
#else
  constexpr float kRounder = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
  const float bounded = clamped(v, -88.0f, 89.0f);  // whose powers of two have the bits of 0 and of infinity
  const float shifted = bounded * 1.44269504f + kRounder, k = shifted - kRounder;
  const float r = bounded - k * 0.693359375f + k * 2.12194440e-4f;
  float series = 1 / 5040.0f;
  series = series * r + 1 / 720.0f, series = series * r + 1 / 120.0f, series = series * r + 1 / 24.0f;
  series = series * r + 1 / 6.0f, series = series * r + 0.5f, series = series * r + 1, series = series * r + 1;
  uint32_t bits;
  float power;
  std::memcpy(&bits, &shifted, 4);
  bits = (bits + 127) << 23;
  std::memcpy(&power, &bits, 4);
  return series * power;
#endif
}

FASTSEG_PIXEL float logistic(float v) { return 1 / (1 + exponential(-v)); }

// e^v - 1. Near 0 that difference would lose its digits.
FASTSEG_PIXEL float exponential_less_one(float v) {
  const float series = v + v * v * (0.5f + v * (1 / 6.0f + v * (1 / 24.0f + v * (1 / 120.0f))));
  const float difference = exponential(v) - 1;
  return fabsf(v) < 0.125f ? series : difference;
}

// The normal distribution's tail beyond |v|, within 1e-7 (Abramowitz and Stegun, 7.1.26).
FASTSEG_PIXEL float normal_tail(float v) {
  const float t = 1 / (1 + 0.2316419f * fabsf(v));
  const float series = 0.127414796f + t * (-0.142248368f + t * (0.710706871f + t * (-0.726576013f + t * 0.530702714f)));
  return t * series * exponential(-0.5f * v * v);
}

struct Activation {
  Operation operation;
  float first, second;  // a clamp's bounds, a leaky ReLU's slope, or an ELU's alpha

  // Hands the function to `each`, which maps its values through it. So the choice stays outside that loop.
  template <class Each>
  FASTSEG_PIXEL void operator()(Each each) const {
    const float a = first, b = second;
    switch (operation) {
      case Operation::relu: return each([](float v) { return v < 0 ? 0 : v; });
      case Operation::clamp: return each([=](float v) { return clamped(v, a, b); });
      case Operation::leaky_relu: return each([=](float v) { return v * (v < 0 ? a : 1); });
      case Operation::hardsigmoid: return each([](float v) { return clamped(v + 3, 0, 6) * (1 / 6.0f); });
      case Operation::hardswish: return each([](float v) { return v * clamped(v + 3, 0, 6) * (1 / 6.0f); });
      case Operation::sigmoid: return each([](float v) { return logistic(v); });
      case Operation::silu: return each([](float v) { return v * logistic(v); });
      case Operation::tanh:
        return each([](float v) {
          const float e = exponential_less_one(2 * clamped(v, -20, 20));
          return e / (e + 2);
        });
      case Operation::elu:
        return each([=](float v) {
          const float below = a * exponential_less_one(v);
          return v > 0 ? v : below;
        });
      case Operation::gelu:
        return each([](float v) {
          const float tail = normal_tail(v);
          return v * (v < 0 ? tail : 1 - tail);
        });
      case Operation::gelu_tanh:
        return each([](float v) { return v * logistic(1.59576912f * (v + 0.044715f * v * v * v)); });
      case Operation::mish:
        return each([](float v) {
          const float e = exponential(v > 20 ? 20 : v), n = e * (e + 2);
          return v * (n / (n + 2));
        });
      default: return;
    }
  }
};

}  // namespace fastseg
