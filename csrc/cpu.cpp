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

// `work` is a copy: byte stores may alias anything that is shared, which would keep it out of registers.
template <class Work>
FASTSEG_PIXEL void loop(int count, const Work work) {
  for (int i = 0; i < count; ++i) work(i);
}

// The same code compiled again, because a wheel cannot assume the instructions of its build machine.
template <class Work>
FASTSEG_AVX2 void loop_with_avx2(int count, const Work& shared) {
  const Work work = shared;
  for (int i = 0; i < count; ++i) work(i);
}

// One thread does all the work of a block, or of a row.
struct Team {
  bool avx2 = FASTSEG_HAS_AVX2;

  template <class Work>
  void each(int count, const Work& work) const {
    avx2 ? loop_with_avx2(count, work) : loop(count, work);
  }
  int claim(int& counter) const { return counter++; }
};

struct Loops {
  int threads;

  template <class Pixel>
  void pixel(const Pixel& kernel, int batch, int rows, int columns) const {
#pragma omp parallel for num_threads(threads) schedule(static)
    for (int64_t row = 0; row < int64_t{batch} * rows; ++row) {
      const int n = static_cast<int>(row / rows), y = static_cast<int>(row % rows);
      Team{}.each(columns, [kernel, n, y](int x) { kernel(n, y, x); });
    }
  }

  template <class Block>
  void block(const Block& kernel, int count) const {
#pragma omp parallel for num_threads(threads) schedule(guided)
    for (int index = 0; index < count; ++index) {
      typename Block::Shared shared;
      kernel(index, shared, Team{});
    }
  }
};

}  // namespace

void run_on_cpu(const Job& job, int threads) {
  std::visit([&](const auto& chosen) { dispatch(chosen, Loops{threads}); }, job);
}

}  // namespace fastseg
