// The widest vector of the instruction set that this unit is compiled for.
//
// Everything in these headers has internal linkage, and calls only what is always inlined. Otherwise the linker
// could give one set's copy of a function to the others.
#pragma once

#include "job.h"

#ifdef __AVX2__
#include <immintrin.h>
#endif
#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

#define FASTSEG_INLINE __attribute__((always_inline))
#define FASTSEG_APART __attribute__((noinline))

namespace fastseg::cpu {
namespace {

// The sums of kRows pixels by kVectors vectors fill three quarters of the registers.
#if defined(__AVX512F__)
constexpr int kLanes = 16, kVectors = 4;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kVectors = 2;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kVectors = 4;
#else
constexpr int kLanes = 4, kVectors = 2;
#endif
constexpr int kRows = 6, kPanel = kLanes * kVectors;
constexpr int kLine = 16;  // floats in a cache line

typedef float Vector __attribute__((vector_size(4 * kLanes)));
typedef float Unaligned __attribute__((vector_size(4 * kLanes), aligned(4)));

// A load may pass a value's last channel, since buffers end in spare bytes. Those lanes are never summed or stored.
FASTSEG_PIXEL Vector get(const float* from) { return *reinterpret_cast<const Unaligned*>(from); }
FASTSEG_PIXEL void put(float* to, Vector value) { *reinterpret_cast<Unaligned*>(to) = value; }
FASTSEG_PIXEL Vector spread(float value) { return value - Vector{}; }

FASTSEG_PIXEL void put_first(float* to, Vector value, int count) {
#if defined(__AVX512F__)
  _mm512_mask_storeu_ps(to, static_cast<__mmask16>((1u << count) - 1), value);
#elif defined(__AVX2__)
  _mm256_maskstore_ps(to, _mm256_cmpgt_epi32(_mm256_set1_epi32(count), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7)),
                      value);
#else
  FASTSEG_UNROLL
  for (int i = 0; i < kLanes; ++i)
    if (i < count) to[i] = value[i];
#endif
}

template <int Count>
struct Floats {
  typedef float Vector __attribute__((vector_size(4 * Count)));
};

// The sum of the lanes, by halves.
template <int Count = kLanes>
FASTSEG_PIXEL float total(typename Floats<Count>::Vector value) {
  if constexpr (Count == 2) {
    return value[0] + value[1];
  } else {
    typename Floats<Count / 2>::Vector halves[2];
    __builtin_memcpy(halves, &value, sizeof value);
    return total<Count / 2>(halves[0] + halves[1]);
  }
}

// Both keep a NaN.
FASTSEG_PIXEL Vector larger(Vector a, Vector b) { return b != b ? b : b > a ? b : a; }
FASTSEG_PIXEL Vector bounded(Vector value, Vector low, Vector high) {
  value = low > value ? low : value;
  return high < value ? high : value;
}

// Asks for a line in the second-level cache. Any address will do.
FASTSEG_PIXEL void fetch(uintptr_t address) { __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2); }
FASTSEG_PIXEL void fetch(uintptr_t address, int floats) {
#pragma GCC unroll 4
  for (int i = 0; i < floats; i += kLine) fetch(address + sizeof(float) * i);
}
FASTSEG_PIXEL void fetch(const float* from, int floats) { fetch(reinterpret_cast<uintptr_t>(from), floats); }
FASTSEG_PIXEL void fetch_pixels(const float* from, int64_t step, int first, int count, int floats) {
  const uintptr_t start = reinterpret_cast<uintptr_t>(from) + sizeof(float) * first * step;
  if (step <= floats) return fetch(start, count * step);
  for (int i = 0; i < count; ++i) fetch(start + sizeof(float) * i * step, floats);
}

FASTSEG_PIXEL int parts(int count, int size) { return (count + size - 1) / size; }
FASTSEG_PIXEL int whole(int count, int size) { return parts(count, size) * size; }
// The size of equal parts of at most `size`.
FASTSEG_PIXEL int evenly(int count, int size) { return parts(count, parts(count, size)); }

// Hands out a thread's scratch memory. With none to hand out, it only adds up the sizes.
struct Scratch {
  char* memory;
  size_t used = 0;

  template <class T>
  T* take(int64_t count) {
    char* taken = memory ? memory + used : nullptr;
    const size_t bytes = count * sizeof(T), room = (bytes + 127) / 64 * 64;  // with a gap that ASan can guard
#ifdef __SANITIZE_ADDRESS__
    if (taken) ASAN_POISON_MEMORY_REGION(taken, room), ASAN_UNPOISON_MEMORY_REGION(taken, bytes);
#endif
    used += room;
    return reinterpret_cast<T*>(taken);
  }
};

// Calls `work(index, first channel)` for each vector of a pixel.
template <int Vectors, class Work>
FASTSEG_PIXEL void each(Work work) {
  FASTSEG_UNROLL
  for (int v = 0; v < Vectors; ++v) work(v, v * kLanes);
}

template <int N>
struct Constant {
  static constexpr int value = N;
};

// Calls `work` with `count`, from 1 to Most, as a constant.
template <int Most, class Work>
FASTSEG_PIXEL void with_constant(int count, Work work) {
  if constexpr (Most > 1)
    if (count < Most) return with_constant<Most - 1>(count, work);
  work(Constant<Most>{});
}

}  // namespace
}  // namespace fastseg::cpu
