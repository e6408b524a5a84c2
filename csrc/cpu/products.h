// The block of sums that stays in registers. Every method's products come from here.
#pragma once

#include "vector.h"

namespace fastseg::cpu {
namespace {

// Memory to fetch while the products run: `step` bytes for each two inputs.
struct Ahead {
  uintptr_t address = 0, step = 0;

  Ahead() = default;
  // Spreads `count` floats over the products of so many inputs.
  Ahead(const float* from, int64_t count, int64_t inputs)
      : address(reinterpret_cast<uintptr_t>(from)), step((8 * count + inputs - 1) / inputs) {}

  FASTSEG_PIXEL void advance(int lines) { fetch(address, lines * kLine), address += step; }
};

// The usual epilogue, for pixels that lie evenly apart: sum + bias + skip, within bounds.
struct Ending {
  float* out;
  const float *bias, *skip;
  int64_t out_step, skip_step;
  float low, high;
  int channels;

  template <int Vectors>
  FASTSEG_PIXEL void store(int pixel, const Vector (&sums)[Vectors]) const {
    FASTSEG_UNROLL
    for (int v = 0, c = 0; v < Vectors; ++v, c += kLanes) {
      Vector value = sums[v] + get(bias + c);
      if (skip) value += get(skip + pixel * skip_step + c);
      value = bounded(value, spread(low), spread(high));
      float* to = out + pixel * out_step + c;
      v + 1 < Vectors || channels == Vectors* kLanes ? put(to, value) : put_first(to, value, channels - c);
    }
  }
};

// sums[row] += inputs of the row * weights. A row's inputs are `runs` runs of `length` floats, and a run starts
// `offset` floats after table[run * table_stride + row]. So they are read where they lie.
struct Product {
  const float* const* table;
  int64_t table_stride, offset;
  int runs, length;
  const float* weights;
  float* sums;
  bool adds;             // to what `sums` holds
  const Ending* ending;  // if there is one, the sums go through it and not to `sums`
  Ahead next_weights, next_inputs;
};

template <int Rows, int Vectors>
struct Registers {
  Vector at[Rows][Vectors] = {};

  template <class Work>
  FASTSEG_PIXEL void each(Work work) {
    FASTSEG_UNROLL
    for (int row = 0; row < Rows; ++row) {
      FASTSEG_UNROLL
      for (int v = 0; v < Vectors; ++v) work(at[row][v], row, v * kLanes);
    }
  }

  FASTSEG_PIXEL void store(const Product& product, int first, int end) {
    if (product.ending) {
      const Ending ending = *product.ending;
      FASTSEG_UNROLL
      for (int row = 0; row < Rows; ++row)
        if (first + row < end) ending.store(first + row, at[row]);
    } else {
      float* const sums = product.sums + int64_t{first} * Vectors * kLanes;
      each([&](Vector sum, int row, int c) FASTSEG_INLINE { put(sums + row * Vectors * kLanes + c, sum); });
    }
  }
};

// Both kernels take whole blocks of rows, so the table and the sums must have room past `end`.
template <int Rows, int Vectors>
FASTSEG_APART void multiply(Product& product, int first, int end) {
  constexpr int kWidth = Vectors * kLanes;
  // So few sums would each wait for their last product, so odd inputs get their own.
  constexpr bool kTwice = Vectors == 1;
  constexpr int kLines = (kWidth + kLine - 1) / kLine;  // enough for all the next weights, if these serve two blocks
  Ahead next_weights = product.next_weights, next_inputs = product.next_inputs;
  for (; first < end; first += Rows) {
    Registers<Rows, Vectors> sums, odd;
    const float* const earlier = product.sums + int64_t{first} * kWidth;
    if (product.adds)
      sums.each([&](Vector& sum, int row, int c) FASTSEG_INLINE { sum = get(earlier + row * kWidth + c); });
    const float* weights = product.weights;
    const float* const* table = product.table + first;
    for (int run = product.runs; run > 0; --run, table += product.table_stride) {
      // The index counts up to zero from the runs' ends, which saves a register.
      const float* ends[Rows];
      FASTSEG_UNROLL
      for (int row = 0; row < Rows; ++row) ends[row] = table[row] + (product.offset + product.length);
      const auto add = [&](auto& to, int64_t k) FASTSEG_INLINE {
        to.each([&](Vector& sum, int row, int c) FASTSEG_INLINE { sum += ends[row][k] * get(weights + c); });
        weights += kWidth;
      };
      int64_t k = -product.length;
      if (k & 1) add(sums, k++);
      for (; k; k += 2)
        next_weights.advance(kLines), add(sums, k), next_inputs.advance(1), add(kTwice ? odd : sums, k + 1);
    }
    if (kTwice) sums.each([&](Vector& sum, int row, int) FASTSEG_INLINE { sum += odd.at[row][0]; });
    sums.store(product, first, end);
  }
  product.next_weights.address = next_weights.address, product.next_inputs.address = next_inputs.address;
}

// As `multiply`, but each output channel has its own input, and a run is one tap.
template <int Vectors>
FASTSEG_APART void multiply_lanes(const Product& product, int first, int end) {
  for (; first < end; first += kRows) {
    Registers<kRows, Vectors> sums;
    const float* weights = product.weights;
    const float* const* table = product.table + first;
    for (int run = product.runs; run > 0; --run, table += product.table_stride, weights += Vectors * kLanes)
      sums.each([&](Vector& sum, int row, int c)
                    FASTSEG_INLINE { sum += get(table[row] + product.offset + c) * get(weights + c); });
    sums.store(product, first, end);
  }
}

// As `multiply`, for too few outputs to fill a vector. Its lanes are inputs, and are added up at the end.
// The weights are [vector of inputs][output][lane].
template <int Outputs>
FASTSEG_APART void multiply_narrow(const Product& product, int first, int end) {
  constexpr int kPixels = Outputs > 2 ? kRows / 2 : kRows;
  for (; first < end; first += kPixels) {
    Registers<kPixels, Outputs> lanes;
    const float* weights = product.weights;
    const float* const* table = product.table + first;
    for (int run = product.runs; run > 0; --run, table += product.table_stride)
      for (int k = 0; k < product.length; k += kLanes, weights += Outputs * kLanes)
        lanes.each([&](Vector& sum, int row, int c) FASTSEG_INLINE { sum += get(table[row] + k) * get(weights + c); });
    Registers<kPixels, 1> sums;
    sums.each([&](Vector& sum, int row, int) FASTSEG_INLINE {
      const auto output = [&](int i) FASTSEG_INLINE { return i < Outputs ? total(lanes.at[row][i]) : 0; };
      sum = Vector{output(0), output(1), output(2), output(3)};
    });
    sums.store(product, first, end);
  }
}

// The rows from `first` to `end`, for a panel of this width. The last few go in smaller blocks.
FASTSEG_PIXEL void multiply(Product& product, int first, int end, int width, bool by_lanes = false) {
  with_constant<kVectors>(width / kLanes, [&](auto vectors) FASTSEG_INLINE {
    if (by_lanes) return multiply_lanes<vectors.value>(product, first, end);
    const int rest = (end - first) % kRows;
    if (rest == 0 || rest == kRows - 1) return multiply<kRows, vectors.value>(product, first, end);
    multiply<kRows, vectors.value>(product, first, end - rest);
    with_constant<3>(least(rest, 3), [&](auto size) FASTSEG_INLINE {
      multiply<1 << (size.value - 1), vectors.value>(product, end - rest, end);
    });
  });
}

}  // namespace
}  // namespace fastseg::cpu
