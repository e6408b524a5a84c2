// Picks the instruction sets, and shares a convolution among the threads.
#include <array>
#include <atomic>
#include <cstdlib>
#include <new>

#include "../crew.h"
#include "job.h"

#ifdef __x86_64__
#include <xmmintrin.h>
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
    void* memory = nullptr;
    const bool found = posix_memalign(&memory, bytes < kHugePage ? 64 : kHugePage, bytes) == 0;
    memory_ = found ? static_cast<char*>(memory) : nullptr, size_ = found ? bytes : 0;
#ifdef MADV_HUGEPAGE
    if (size_ >= kHugePage) madvise(memory_, size_ / kHugePage * kHugePage, MADV_HUGEPAGE);  // only a hint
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
  const size_t bytes = kernels.scratch_bytes(job);
  std::atomic<bool> failed{false};
  Crew::share(kernels.shares(job), threads, [&](int share) {
    static thread_local Workspace workspace;
    [[maybe_unused]] const WithoutDenormals mode;
    if (char* scratch = workspace.reserve(bytes)) kernels.run(job, share, scratch);
    else failed = true;
  });
  if (failed) throw std::bad_alloc();
}

}  // namespace fastseg::cpu
