// What every per-pixel kernel is made of. Each header here compiles for the host and for the device.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#include <cuda_fp16.h>
#define FASTSEG_PIXEL __host__ __device__ __forceinline__
#elif defined(__GNUC__)
#define FASTSEG_PIXEL inline __attribute__((always_inline))
#else
#define FASTSEG_PIXEL inline
#endif

// A host meets FP16 only in tests of the GPU's layout, where compiling quickly matters more than running quickly.
#if defined(__GNUC__) && !defined(__CUDACC__)
#define FASTSEG_HALF __attribute__((noinline))
#else
#define FASTSEG_HALF FASTSEG_PIXEL
#endif

// On the device, an array stays in registers only if every loop over it unrolls. A loop over
// lanes also has no dependence between its turns, so the host runs it as vector instructions.
#ifdef __CUDA_ARCH__
#define FASTSEG_UNROLL _Pragma("unroll")
#define FASTSEG_ROLLED _Pragma("unroll 1")
#define FASTSEG_LANES _Pragma("unroll")
#else
#if defined(__GNUC__) && !defined(__CUDACC__)
#define FASTSEG_UNROLL _Pragma("GCC unroll 16")
#else
#define FASTSEG_UNROLL
#endif
#define FASTSEG_ROLLED
#ifdef _OPENMP
#define FASTSEG_LANES _Pragma("omp simd")
#else
#define FASTSEG_LANES
#endif
#endif

namespace fastseg {

FASTSEG_PIXEL int least(int a, int b) { return a < b ? a : b; }
FASTSEG_PIXEL int most(int a, int b) { return a > b ? a : b; }

enum class Type { uint8, uint16, int32, float16, float32, int8 };

// A resampling along one axis: output i is the weighted sum of `count` inputs from first(i) on.
struct Taps {
  uintptr_t starts, weights;
  int size, count;

  FASTSEG_PIXEL int first(int i) const { return reinterpret_cast<const int*>(starts)[i]; }
  // How many of those inputs it needs: the rest have a weight of zero. These follow the starts.
  FASTSEG_PIXEL int used(int i) const { return first(size + i); }
  FASTSEG_PIXEL float weight(int i, int tap) const {
    return reinterpret_cast<const float*>(weights)[int64_t{i} * count + tap];
  }
};

constexpr float kHalfMax = 65504.0f;

// IEEE binary16. The host conversions are spelled out because C++17 has no such type.
struct Half {
  uint16_t bits;

  Half() = default;

  FASTSEG_HALF explicit Half(float value) {
#ifdef __CUDA_ARCH__
    bits = __half_as_ushort(__float2half_rn(value));
#else
    const float size = std::fabs(value);
    if (size < 65520.0f) {
      const int exponent = size < 0x1p-14f ? -14 : std::ilogb(size);
      bits = ((exponent + 14) << 10) + static_cast<int>(std::nearbyint(std::ldexp(size, 10 - exponent)));
    } else {
      bits = std::isnan(value) ? 0x7e00 : 0x7c00;
    }
    bits |= std::signbit(value) << 15;
#endif
  }

  FASTSEG_HALF explicit operator float() const {
#ifdef __CUDA_ARCH__
    return __half2float(__ushort_as_half(bits));
#else
    const int exponent = bits >> 10 & 31, fraction = bits & 1023;
    float size = exponent ? (1024 + fraction) * 0x1p-25f * (1u << exponent) : fraction * 0x1p-24f;
    if (exponent == 31) size = fraction ? NAN : INFINITY;
    return bits >> 15 ? -size : size;
#endif
  }
};

// An NHWC tensor whose pixels lie `pitch` elements apart.
struct Image {
  uintptr_t data;
  Type type;
  int batch, height, width, channels, pitch;

  template <class T>
  FASTSEG_PIXEL T* at(int n, int y, int x) const {
    return reinterpret_cast<T*>(data) + ((int64_t{n} * height + y) * width + x) * pitch;
  }
  FASTSEG_PIXEL bool has(int y, int x) const { return unsigned(y) < unsigned(height) && unsigned(x) < unsigned(width); }
};

// Neighbouring channels, moved by one instruction.
template <class T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack {
  T lane[N];

  FASTSEG_PIXEL float operator[](int i) const { return float(lane[i]); }
};

// GPU buffers pad their channels to whole packs. CPU buffers do not, and end in spare bytes instead,
// so that the last lanes may hold anything.
template <int N, class T>
FASTSEG_PIXEL Pack<T, N> load(const T* from) {
#ifdef __CUDA_ARCH__
  return *reinterpret_cast<const Pack<T, N>*>(from);
#else
  Pack<T, N> pack;
  std::memcpy(&pack, from, sizeof pack);
  return pack;
#endif
}

template <class T, int N>
FASTSEG_PIXEL void store(T* to, const Pack<T, N>& pack) {
#ifdef __CUDA_ARCH__
  if constexpr (sizeof pack == sizeof(uint4)) {  // nvcc splits a plain store if other stores lie beside it
    uint4 words;
    memcpy(&words, &pack, sizeof words);
    __stwb(reinterpret_cast<uint4*>(to), words);
  } else {
    *reinterpret_cast<Pack<T, N>*>(to) = pack;
  }
#else
  std::memcpy(to, &pack, sizeof pack);
#endif
}

}  // namespace fastseg
