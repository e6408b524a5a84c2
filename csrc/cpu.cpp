#include <algorithm>

#include "crew.h"
#include "jobs.h"

// All that a function calls becomes part of it. GCC would drop that from a copy with fewer arguments.
#if defined(__clang__)
#define FASTSEG_WHOLE __attribute__((flatten, noinline))
#elif defined(__GNUC__)
#define FASTSEG_WHOLE __attribute__((flatten, noinline, noclone))
#else
#define FASTSEG_WHOLE
#endif

// The same code is compiled again for each set of instructions, because a wheel cannot assume its build machine's.
#if defined(__GNUC__) && defined(__x86_64__)
#define FASTSEG_FOR(instructions) __attribute__((target(instructions))) FASTSEG_WHOLE
#define FASTSEG_HAS(instructions) (__builtin_cpu_init(), __builtin_cpu_supports(instructions))
#else
#define FASTSEG_FOR(instructions)
#define FASTSEG_HAS(instructions) false
#endif

namespace fastseg {
namespace {

int widest_vector() {
  if (!FASTSEG_HAS("avx2") || !FASTSEG_HAS("fma")) return 128;
  const bool wide = FASTSEG_HAS("avx512f") && FASTSEG_HAS("avx512vl") && FASTSEG_HAS("avx512bw");
  return wide && FASTSEG_HAS("avx512dq") ? 512 : 256;
}

int vector_bits = widest_vector();

template <class Work, class... Args>
FASTSEG_WHOLE void plainly(const Work& work, const Args&... args) { work(args...); }

template <class Work, class... Args>
FASTSEG_FOR("avx2,fma") void with_avx2(const Work& work, const Args&... args) { work(args...); }

template <class Work, class... Args>
FASTSEG_FOR("avx2,fma,avx512f,avx512vl,avx512bw,avx512dq") void with_avx512(const Work& work, const Args&... args) {
  work(args...);
}

// One thread does all the work of a block.
struct Team {
  template <class Work>
  void each(int count, const Work& work) const {
    for (int i = 0; i < count; ++i) work(i);
  }
  int claim(int& counter) const { return counter++; }
};

struct Loops {
  static constexpr bool kOnHost = true;
  static constexpr int64_t kWorthThreads = 1 << 16;  // values: about ten microseconds of work

  int threads;

  int threads_for(int64_t values) const { return values < kWorthThreads ? 1 : threads; }

  template <class Pixel>
  void pixel(const Pixel& kernel, int batch, int rows, int columns) const {
    Crew::share(batch * rows, threads_for(16 * int64_t{batch} * rows * columns), [&](int row) {
      const int n = row / rows, y = row % rows;
      const auto loop = [&kernel, n, y, columns] {
        const Pixel own = kernel;  // byte stores may alias anything shared, which would keep it out of registers
        for (int x = 0; x < columns; ++x) own(n, y, x);
      };
      vector_bits > 128 ? with_avx2(loop) : loop();
    });
  }

  template <class Block>
  void block(const Block& kernel, int count) const {
    Crew::share(count, threads, [&](int index) {
      typename Block::Shared shared;
      kernel(index, shared, Team{});
    });
  }

  template <class Item>
  void item(const Item& kernel, int count) const {
    for (int index = 0; index < count; ++index) kernel(index);
  }

  template <class Work, class... Args>
  void vectorised(const Work& work, const Args&... args) const {
    if (vector_bits == 512) return with_avx512(work, Fixed<16>{}, args...);
    vector_bits == 256 ? with_avx2(work, Fixed<8>{}, args...) : plainly(work, Fixed<4>{}, args...);
  }

  template <class Work>
  void strip(const Work& work, int count, int64_t values) const {
    Crew::share(count, threads_for(values), [&](int index) { vectorised(work, index); });
  }
};

}  // namespace

void run_on_cpu(const Job& job, int threads) {
  std::visit([&](const auto& chosen) { dispatch(chosen, Loops{threads}); }, job);
}

void limit_vectors(int bits) { vector_bits = std::min(bits, widest_vector()); }

}  // namespace fastseg
