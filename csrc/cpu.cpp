#include "jobs.h"

#if defined(__GNUC__) && defined(__x86_64__)
#define FASTSEG_AVX2 __attribute__((target("avx2,fma"), flatten))
#define FASTSEG_HAS_AVX2 (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
#else
#define FASTSEG_AVX2
#define FASTSEG_HAS_AVX2 false
#endif

namespace fastseg {
namespace {

// One thread does all the work of a block.
struct Team {
  template <class Work>
  FASTSEG_PIXEL void each(int count, Work work) const {
    for (int i = 0; i < count; ++i) work(i);
  }
  FASTSEG_PIXEL int claim(int& counter) const { return counter++; }
};

// The same code compiled again, because a wheel cannot assume the instructions of its build machine.
template <class Work>
FASTSEG_AVX2 void with_avx2(const Work& work, int64_t i) {
  work(i);
}

// The work is on a copy of the kernel: byte stores may alias anything that is shared, which would keep it
// out of registers.
struct Loops {
  int threads;

  template <class Work>
  void in_parallel(int64_t count, const Work& work) const {
    const bool avx2 = FASTSEG_HAS_AVX2;
#pragma omp parallel for num_threads(threads) schedule(guided)
    for (int64_t i = 0; i < count; ++i) avx2 ? with_avx2(work, i) : work(i);
  }

  template <class Pixel>
  void pixel(const Pixel& kernel, int batch, int rows, int columns) const {
    in_parallel(int64_t{batch} * rows, [&kernel, rows, columns](int64_t row) {
      const Pixel copy = kernel;
      const int n = static_cast<int>(row / rows), y = static_cast<int>(row % rows), end = columns;
      for (int x = 0; x < end; ++x) copy(n, y, x);
    });
  }

  template <class Block>
  void block(const Block& kernel, int count) const {
    in_parallel(count, [&kernel](int64_t index) {
      const Block copy = kernel;
      typename Block::Shared shared;
      copy(static_cast<int>(index), shared, Team{});
    });
  }
};

}  // namespace

void run_on_cpu(const Job& job, int threads) {
  std::visit([&](const auto& chosen) { dispatch(chosen, Loops{threads}); }, job);
}

}  // namespace fastseg
