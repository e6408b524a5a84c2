// Picks the instruction sets, and shares a convolution among the threads.
#include <array>
#include <atomic>
#include <cstdlib>
#include <new>
#include <vector>

#include "job.h"

#ifdef __x86_64__
#include <xmmintrin.h>
#endif
#ifdef _OPENMP
#include <omp.h>
#endif
#ifdef __linux__
#include <sys/mman.h>
#endif

namespace fastseg::cpu {

extern const Kernels baseline, avx2, avx512;

namespace {

// Each thread has one for all layers and engines, so that it stays in that thread's caches.
class Workspace {
 public:
  ~Workspace() { std::free(memory_); }

  // Null if there is no memory.
  char* reserve(size_t bytes) {
    if (bytes <= size_) return memory_;
    std::free(memory_);
    bytes = (bytes + kHugePage - 1) / kHugePage * kHugePage;
    memory_ = static_cast<char*>(std::aligned_alloc(kHugePage, bytes));
    size_ = memory_ ? bytes : 0;
#ifdef MADV_HUGEPAGE
    if (memory_) madvise(memory_, size_, MADV_HUGEPAGE);  // only a hint
#endif
    return memory_;
  }

 private:
  static constexpr size_t kHugePage = 2 << 20;
  char* memory_ = nullptr;
  size_t size_ = 0;
};

// While one lives, this thread takes denormals as zero. Many x86 cores need a hundred cycles for each.
struct WithoutDenormals {
#ifdef __x86_64__
  const unsigned before = _mm_getcsr();
  WithoutDenormals() { _mm_setcsr(before | 0x8040); }
  ~WithoutDenormals() { _mm_setcsr(before); }
#endif
};

// Some consecutive shares, in a cache line of their own.
struct alignas(64) Part {
  std::atomic<int> next;
  int end;

  bool waits() const { return next < end; }
};

int thread_number() {
#ifdef _OPENMP
  return omp_get_thread_num();
#else
  return 0;
#endif
}

}  // namespace

const Kernels* const* supported_kernels() {
  static const auto found = [] {
    std::array<const Kernels*, 4> sets{};
    auto next = sets.begin();
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
      if (__builtin_cpu_supports("avx512f")) *next++ = &avx512;
      *next++ = &avx2;
    }
#endif
    *next = &baseline;
    return sets;
  }();
  return found.data();
}

void convolve(const Kernels& kernels, const Convolution& job, int threads) {
  const int shares = kernels.shares(job);
  const size_t bytes = kernels.scratch_bytes(job);
  // Each thread starts on its own part of the image, which it also wrote in the layer before. Then it helps the others.
  std::vector<Part> parts(threads);
  for (int64_t i = 0; i < threads; ++i) parts[i].next = shares * i / threads, parts[i].end = shares * (i + 1) / threads;
    // Always the whole team, because OpenMP ends the threads that a smaller one leaves out.
#pragma omp parallel num_threads(threads) if (shares > 1)
  {
    static thread_local Workspace workspace;
    [[maybe_unused]] const WithoutDenormals mode;
    for (int i = 0; i < threads; ++i) {
      Part& part = parts[(thread_number() + i) % threads];
      if (char* scratch = part.waits() ? workspace.reserve(bytes) : nullptr)
        for (int share = part.next++; share < part.end; share = part.next++) kernels.run(job, share, scratch);
    }
  }
  for (const Part& part : parts)
    if (part.waits()) throw std::bad_alloc();
}

}  // namespace fastseg::cpu
