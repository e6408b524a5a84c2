// Short vectors that stay in registers. On a GPU any unrolled array does; GCC and Clang need their own type.
#pragma once

#include <type_traits>

#include "pixels.h"

namespace fastseg {

#if defined(__GNUC__) && !defined(__CUDACC__)

template <class T, int N>
struct Lanes {
  typedef T Vector __attribute__((vector_size(N * sizeof(T))));
  typedef T Unaligned __attribute__((vector_size(N * sizeof(T)), aligned(sizeof(T)), may_alias));
  Vector lane{};

  Lanes() = default;
  FASTSEG_PIXEL Lanes(T a, T b, T c, T d) : lane(Vector{a, b, c, d}) {}
  template <class From>
  FASTSEG_PIXEL void read(const From* from) {
    if constexpr (std::is_same_v<From, T>) lane = *reinterpret_cast<const Unaligned*>(from);
    else for (int i = 0; i < N; ++i) lane[i] = T(from[i]);
  }
  FASTSEG_PIXEL void write(T* to) const { *reinterpret_cast<Unaligned*>(to) = lane; }
  FASTSEG_PIXEL void fill(T value) { lane = Vector{} + value; }
  FASTSEG_PIXEL void scale(const Lanes& gain, const Lanes& offset) { lane = lane * gain.lane + offset.lane; }
  FASTSEG_PIXEL void swap_first_and_third() { lane = Vector{lane[2], lane[1], lane[0], lane[3]}; }
  // Fixed-point numbers, cut to whole ones from 0 to 255.
  FASTSEG_PIXEL void read_bytes(const Lanes<int, N>& from, int shift) {
    const auto whole = (from.lane > 0 ? from.lane : 0) >> shift;
    lane = __builtin_convertvector(whole < 255 ? whole : 255, Vector);
  }
  FASTSEG_PIXEL void add(T weight, const Lanes& other) { lane += weight * other.lane; }
  // Adds lane i times `other` to sums[i]. Through memory, from where a broadcast takes no shuffle.
  template <class Other>
  FASTSEG_PIXEL void add_products(const Other& other, Other (&sums)[N]) const {
    union {
      Vector all;
      T each[N];
    } stored{lane};
    asm("" : "+m"(stored));
    FASTSEG_UNROLL
    for (int i = 0; i < N; ++i) sums[i].add(stored.each[i], other);
  }
  // Takes each of `other` that is larger, and notes `id` in the same lanes of `ids`.
  FASTSEG_PIXEL void keep_larger(const Lanes& other, int id, Lanes<int, N>& ids) {
    const auto larger = other.lane > lane;
    ids.lane = larger ? id : ids.lane, lane = larger ? other.lane : lane;
  }
};

#else

template <class T, int N>
struct Lanes {
  T lane[N] = {};

  Lanes() = default;
  FASTSEG_PIXEL Lanes(T a, T b, T c, T d) : lane{a, b, c, d} {}
  template <class Do>
  static FASTSEG_PIXEL void each(Do work) {
    FASTSEG_UNROLL
    for (int i = 0; i < N; ++i) work(i);
  }
  template <class From>
  FASTSEG_PIXEL void read(const From* from) {
    const Pack<From, N> pack = load<N>(from);
    each([&](int i) { lane[i] = T(pack.lane[i]); });
  }
  FASTSEG_PIXEL void write(T* to) const {
    each([&](int i) { to[i] = lane[i]; });
  }
  FASTSEG_PIXEL void scale(const Lanes& gain, const Lanes& offset) {
    each([&](int i) { lane[i] = lane[i] * gain.lane[i] + offset.lane[i]; });
  }
  FASTSEG_PIXEL void swap_first_and_third() { *this = {lane[2], lane[1], lane[0], lane[3]}; }
  FASTSEG_PIXEL void fill(T value) {
    each([&](int i) { lane[i] = value; });
  }
  FASTSEG_PIXEL void read_bytes(const Lanes<int, N>& from, int shift) {
    each([&](int i) { lane[i] = T(least(most(from.lane[i], 0) >> shift, 255)); });
  }
  FASTSEG_PIXEL void add(T weight, const Lanes& other) {
    each([&](int i) { lane[i] += weight * other.lane[i]; });
  }
  template <class Other>
  FASTSEG_PIXEL void add_products(const Other& other, Other (&sums)[N]) const {
    each([&](int i) { sums[i].add(lane[i], other); });
  }
  FASTSEG_PIXEL void keep_larger(const Lanes& other, int id, Lanes<int, N>& ids) {
    each([&](int i) {
      if (other.lane[i] > lane[i]) lane[i] = other.lane[i], ids.lane[i] = id;
    });
  }
};

#endif

}  // namespace fastseg
