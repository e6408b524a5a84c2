// Winograd's transforms on the points 0, a, -a, b, -b and infinity. Six inputs give 7 - taps outputs, so
// F(5x5, 2x2), F(4x4, 3x3), F(3x3, 4x4) and F(2x2, 5x5) differ only in where the output transform stops.
#pragma once

#include "vector.h"

namespace fastseg::cpu {
namespace {

constexpr int kSide = 6, kPositions = kSide * kSide;
// Exact in binary, and near to each other's inverse, which keeps the rounding small. kernels/cpu_weights.py has them
// too.
constexpr float kA = 0.625f, kB = 1.5f, kAA = kA * kA, kBB = kB * kB;

// Room for a position's matrix. An odd number of lines puts the 36 of them in different sets of the cache.
FASTSEG_PIXEL int64_t unaliased(int floats) { return (parts(floats, kLine) | 1) * kLine; }

template <class Read, class Write>
FASTSEG_PIXEL void forward(Read read, Write write) {
  const Vector d0 = read(0), d1 = read(1), d2 = read(2), d3 = read(3), d4 = read(4), d5 = read(5);
  const Vector even_a = d4 - kBB * d2, odd_a = d3 - kBB * d1, even_b = d4 - kAA * d2, odd_b = d3 - kAA * d1;
  write(0, even_a - kAA * (d2 - kBB * d0));
  write(1, even_a + kA * odd_a), write(2, even_a - kA * odd_a);
  write(3, even_b + kB * odd_b), write(4, even_b - kB * odd_b);
  write(5, d5 - kBB * d3 - kAA * odd_a);
}

template <int Outputs, class Read, class Write>
FASTSEG_PIXEL void backward(Read read, Write write) {
  const Vector m1 = read(1), m2 = read(2), m3 = read(3), m4 = read(4);
  const Vector even_a = m1 + m2, odd_a = m1 - m2, even_b = m3 + m4, odd_b = m3 - m4;
  const auto power = [&](int i, float a, Vector of_a, float b, Vector of_b) FASTSEG_INLINE {
    if (i < Outputs) write(i, (i == Outputs - 1 ? read(5) + a * of_a : a * of_a) + b * of_b);
  };
  write(0, read(0) + even_a + even_b);
  power(1, kA, odd_a, kB, odd_b), power(2, kAA, even_a, kBB, even_b), power(3, kAA * kA, odd_a, kBB * kB, odd_b);
  power(4, kAA * kAA, even_a, kBB * kBB, even_b);
}

// One tile's channels, from `pixel(y, x)` to 36 matrices that lie `stride` floats apart.
template <class Pixel>
FASTSEG_PIXEL void transform_tile(Pixel pixel, int channels, float* to, int64_t stride) {
  for (int c = 0; c < channels; c += kLanes) {
    Vector half[kSide][kSide];
#pragma GCC unroll 1
    for (int y = 0; y < kSide; ++y)
      forward([&](int x) FASTSEG_INLINE { return get(pixel(y, x) + c); },
              [&](int x, Vector value) FASTSEG_INLINE { half[y][x] = value; });
    float* next = to + c;
#pragma GCC unroll 1
    for (int x = 0; x < kSide; ++x)
      forward([&](int y) FASTSEG_INLINE { return half[y][x]; },
              [&](int, Vector value) FASTSEG_INLINE { put(next, value), next += stride; });
  }
}

// The other way, into sums that lie `rows` and `columns` floats apart. Positions count down the columns.
template <int Outputs>
FASTSEG_APART void restore_tile(const float* from, int64_t stride, int width, float* sums, int rows, int columns) {
  for (int c = 0; c < width; c += kLanes) {
    Vector half[Outputs][kSide];
    const float* column = from + c;
    FASTSEG_UNROLL
    for (int x = 0; x < kSide; ++x, column += kSide * stride)
      backward<Outputs>([&](int y) FASTSEG_INLINE { return get(column + y * stride); },
                        [&](int y, Vector value) FASTSEG_INLINE { half[y][x] = value; });
    FASTSEG_UNROLL
    for (int y = 0; y < Outputs; ++y)
      backward<Outputs>([&](int x) FASTSEG_INLINE { return half[y][x]; },
                        [&](int x, Vector value) FASTSEG_INLINE { put(sums + y * rows + x * columns + c, value); });
  }
}

}  // namespace
}  // namespace fastseg::cpu
