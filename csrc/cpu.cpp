#include "jobs.h"

#if defined(__GNUC__) && defined(__x86_64__)
#define FASTSEG_AVX2 __attribute__((target("avx2,fma")))
#define FASTSEG_HAS_AVX2 (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
#else
#define FASTSEG_AVX2
#define FASTSEG_HAS_AVX2 false
#endif

namespace fastseg {
namespace {

// `pixel` is a copy: byte stores may alias anything that is shared, which would keep it out of registers.
template <class Pixel>
FASTSEG_PIXEL void run_row(const Pixel pixel, int n, int y, int columns) {
  for (int x = 0; x < columns; ++x) pixel(n, y, x);
}

// The same code compiled again, because a wheel cannot assume the instructions of its build machine.
template <class Pixel>
FASTSEG_AVX2 void run_row_avx2(const Pixel& pixel, int n, int y, int columns) {
  run_row(pixel, n, y, columns);
}

}  // namespace

void run_on_cpu(const Job& job, [[maybe_unused]] int threads) {
  const bool avx2 = FASTSEG_HAS_AVX2;
  const auto each = [&](const auto& pixel, int batch, int rows, int columns) {
#pragma omp parallel for num_threads(threads) schedule(static)
    for (int64_t row = 0; row < int64_t{batch} * rows; ++row) {
      const int n = static_cast<int>(row / rows), y = static_cast<int>(row % rows);
      avx2 ? run_row_avx2(pixel, n, y, columns) : run_row(pixel, n, y, columns);
    }
  };
  std::visit([&](const auto& chosen) { dispatch(chosen, each); }, job);
}

}  // namespace fastseg
