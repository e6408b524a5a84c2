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

  FASTSEG_PIXEL void advance() { fetch(address), address += step; }
};

// sums[row] += inputs of the row * weights. A row's inputs are `runs` runs of `length` floats, and a run starts
// `offset` floats after table[run * table_stride + row]. So they are read where they lie.
struct Product {
  const float* const* table;
  int64_t table_stride, offset;
  int runs, length;
  const float* weights;
  float* sums;
  bool adds;  // to what `sums` holds
  Ahead next_weights, next_inputs;
};

template <int Rows, int Vectors>
struct Registers {
  Vector at[Rows][Vectors];

  template <class Work>
  FASTSEG_PIXEL void each(Work work) {
    FASTSEG_UNROLL
    for (int row = 0; row < Rows; ++row) {
      FASTSEG_UNROLL
      for (int v = 0; v < Vectors; ++v) work(at[row][v], row, v * kLanes);
    }
  }
};

template <int Rows, int Vectors>
FASTSEG_APART void multiply(Product& product, int first) {
  constexpr int kWidth = Vectors * kLanes;
  // Few sums would each wait for their last product, so odd inputs get their own.
  constexpr bool kTwice = Vectors == 1;
  Registers<Rows, Vectors> sums, odd;
  odd.each([](Vector& sum, int, int) FASTSEG_INLINE { sum = Vector{}; });
  float* const stored = product.sums + int64_t{first} * kWidth;
  if (product.adds) sums.each([&](Vector& sum, int row, int c) FASTSEG_INLINE { sum = get(stored + row * kWidth + c); });
  else sums.each([](Vector& sum, int, int) FASTSEG_INLINE { sum = Vector{}; });

  const float* weights = product.weights;
  Ahead next_weights = product.next_weights, next_inputs = product.next_inputs;
  for (int run = 0; run < product.runs; ++run) {
    // The index counts up to zero from the runs' ends, which saves a register.
    const float* ends[Rows];
    FASTSEG_UNROLL
    for (int row = 0; row < Rows; ++row)
      ends[row] = product.table[run * product.table_stride + first + row] + product.offset + product.length;
    const auto add = [&](auto& to, int64_t k) FASTSEG_INLINE {
      to.each([&](Vector& sum, int row, int c) FASTSEG_INLINE { sum += ends[row][k] * get(weights + c); });
      weights += kWidth;
    };
    int64_t k = -product.length;
    if (k & 1) add(sums, k++);
    for (; k; k += 2) next_weights.advance(), add(sums, k), next_inputs.advance(), add(kTwice ? odd : sums, k + 1);
  }
  product.next_weights.address = next_weights.address, product.next_inputs.address = next_inputs.address;
  sums.each([&](Vector& sum, int row, int c)
                FASTSEG_INLINE { put(stored + row * kWidth + c, kTwice ? sum + odd.at[row][0] : sum); });
}

// As `multiply`, but each output channel has its own input, and a run is one tap.
template <int Rows, int Vectors>
FASTSEG_APART void multiply_lanes(Product& product, int first) {
  constexpr int kWidth = Vectors * kLanes;
  Registers<Rows, Vectors> sums;
  sums.each([](Vector& sum, int, int) FASTSEG_INLINE { sum = Vector{}; });
  for (int run = 0; run < product.runs; ++run) {
    const float* const* inputs = product.table + run * product.table_stride + first;
    const float* weights = product.weights + int64_t{run} * kWidth;
    sums.each([&](Vector& sum, int row, int c)
                  FASTSEG_INLINE { sum += get(inputs[row] + product.offset + c) * get(weights + c); });
  }
  float* const stored = product.sums + int64_t{first} * kWidth;
  sums.each([&](Vector& sum, int row, int c) FASTSEG_INLINE { put(stored + row * kWidth + c, sum); });
}

// Runs the product on up to kRows rows from `first` on. It may do more than `rows`, so the table and sums have room.
FASTSEG_PIXEL void multiply(Product& product, int first, int rows, int width, bool by_lanes = false) {
  with_constant<kVectors>(width / kLanes, [&](auto vectors) FASTSEG_INLINE {
    if (by_lanes) return multiply_lanes<kRows, vectors.value>(product, first);
    if (rows == 1) return multiply<1, vectors.value>(product, first);
    with_constant<kRows / 2>((rows + 1) / 2,
                             [&](auto pairs) FASTSEG_INLINE { multiply<2 * pairs.value, vectors.value>(product, first); });
  });
}

}  // namespace
}  // namespace fastseg::cpu
