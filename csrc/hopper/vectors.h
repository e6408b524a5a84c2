// Vectors of 8 channels, in the three types that the epilogue meets.
#pragma once

#include "job.h"

namespace fastseg::hopper {

using Floats = Pack<float, 8>;
using Levels = Pack<uint32_t, 2>;  // in INT8

constexpr uint32_t kZeros = 0, kLowest = 0xfc00fc00;  // in FP16
constexpr float kTopLevel = 127;

// Conversion instructions run at an eighth of the rate of additions, so levels pass through a float's low
// bits instead. Adding this leaves the nearest whole number there, and the even one of a tie.
constexpr float kRounder = 0x1.8p23f;

FASTSEG_DEVICE uint16_t to_levels(float first, float second, float per_scale, float lowest) {
  const auto level = [&](float v) {
    return bits_of(fminf(fmaxf(fmaf(v, per_scale, kRounder), kRounder + lowest), kRounder + kTopLevel));
  };
  return low_bytes(level(first), level(second));
}

// Each byte, plus 128, becomes the units of a float. The second's float has eight bits of fraction.
FASTSEG_DEVICE float2 from_levels(uint32_t pair) {
  return {with_bits((pair & 0xff) ^ 0x4b400080) - (kRounder + 128),
          with_bits((pair & 0xff00) ^ 0x47408000) - (kRounder / 256 + 128)};
}

FASTSEG_DEVICE Levels to_levels(const Floats& values, float per_scale) {
  const auto pair = [&](int i) -> uint32_t { return to_levels(values[i], values[i + 1], per_scale, -kTopLevel); };
  return {{pair(0) | pair(2) << 16, pair(4) | pair(6) << 16}};
}

FASTSEG_DEVICE float2 pair_of(const Words& words, int i) { return widen(words.lane[i]); }
FASTSEG_DEVICE float2 pair_of(const Levels& levels, int i) { return from_levels(levels.lane[i / 2] >> i % 2 * 16); }

template <int Count>
FASTSEG_DEVICE Floats widen(const Pack<uint32_t, Count>& vector, float scale = 1) {
  Floats values;
  FASTSEG_UNROLL
  for (int i = 0; i < 4; ++i) {
    const float2 pair = pair_of(vector, i);
    values.lane[2 * i] = pair.x * scale, values.lane[2 * i + 1] = pair.y * scale;
  }
  return values;
}

FASTSEG_DEVICE void add(Floats& sum, const Floats& more) {
  FASTSEG_UNROLL
  for (int i = 0; i < 8; ++i) sum.lane[i] += more.lane[i];
}

FASTSEG_DEVICE void set_lowest(Words& words) { words = {{kLowest, kLowest, kLowest, kLowest}}; }
FASTSEG_DEVICE void set_lowest(Levels& levels) { levels = {{0x81818181, 0x81818181}}; }

template <int Count>
FASTSEG_DEVICE void keep_larger(Pack<uint32_t, Count>& best, const Pack<uint32_t, Count> other) {
  FASTSEG_UNROLL
  for (int i = 0; i < Count; ++i)
    best.lane[i] = Count == 4 ? larger(best.lane[i], other.lane[i]) : larger_bytes(best.lane[i], other.lane[i]);
}

FASTSEG_DEVICE Floats read_operand(const Step& step, float scale, int n, int y, int x, int channel) {
  const Image& in = step.operand;
  if (in.type == Type::int8)
    return widen(load<2>(reinterpret_cast<uint32_t*>(in.at<int8_t>(n, y, x) + channel)), scale);
  if (!step.one_channel)
    return in.type == Type::float16 ? widen(load<4>(reinterpret_cast<uint32_t*>(in.at<Half>(n, y, x) + channel)))
                                    : load<8>(in.at<float>(n, y, x) + channel);
  const float v = in.type == Type::float16 ? float(*in.at<Half>(n, y, x)) : *in.at<float>(n, y, x);
  return {{v, v, v, v, v, v, v, v}};
}

}  // namespace fastseg::hopper
