// How the CPU's kernels share their work among torch's OpenMP threads.
//
// A parallel region ends only when each of its threads has had a core, which takes milliseconds where cores are busy.
// So one region serves many launches, and a launch waits only for the threads that took some of its work.
#pragma once

#include <atomic>
#include <cstdint>
#include <exception>
#include <functional>
#include <thread>
#include <vector>

#ifdef _OPENMP
#include <omp.h>
#endif

namespace fastseg {

class Crew {
 public:
  // Calls `lead` on this thread, while the others stand by for the work that it shares.
  static void gather(int threads, const std::function<void()>& lead) {
    if (threads == 1 || led_) return lead();
    Crew crew;
    std::exception_ptr error;
    // Always the whole team, because OpenMP ends the threads that a smaller one leaves out.
#pragma omp parallel num_threads(threads)
    if (const int number = thread_number()) {
      crew.stand_by(number);
    } else {
      led_ = &crew;
      try {
        lead();
      } catch (...) {
        error = std::current_exception();
      }
      led_ = nullptr, crew.dismissed_ = true;
    }
    if (error) std::rethrow_exception(error);
  }

  // Calls `work`, which must not throw, once with each index below `count`.
  static void share(int count, int threads, const std::function<void(int)>& work) {
    if (threads == 1 || count <= 1) {
      for (int index = 0; index < count; ++index) work(index);
      return;
    }
    Task task{work, std::vector<Part>(threads)};
    for (int64_t i = 0; i < threads; ++i)
      task.parts[i].next = count * i / threads, task.parts[i].end = count * (i + 1) / threads;
    gather(threads, [&] { led_->complete(task); });
  }

 private:
  // Some consecutive indices, in a cache line of their own.
  struct alignas(64) Part {
    std::atomic<int> next;
    int end;
  };

  struct Task {
    const std::function<void(int)>& work;
    std::vector<Part> parts;

    // Each thread starts on its own part of the image, which it also wrote in the layer before. Then it helps the others.
    void join(int number) {
      for (size_t i = 0; i < parts.size(); ++i) {
        Part& part = parts[(number + i) % parts.size()];
        for (int index; part.next < part.end && (index = part.next++) < part.end;) work(index);
      }
    }
  };

  // A thread counts itself in before it looks for the task, so the task outlives all that have seen it.
  void complete(Task& task) {
    task_ = &task, ++tasks_;
    task.join(0);
    task_ = nullptr;
    wait([&] { return helpers_ == 0; });
  }

  void stand_by(int number) {
    for (unsigned seen = 0; wait([&] { return tasks_ != seen || dismissed_; }), !dismissed_; --helpers_) {
      seen = tasks_, ++helpers_;
      if (Task* task = task_) task->join(number);
    }
  }

  // After a fraction of a millisecond, the thread that is awaited may be one that needs this core.
  template <class Ready>
  static void wait(Ready ready) {
    for (int spins = 0; !ready();) {
      if (spins < kSpins) ++spins, relax();
      else std::this_thread::yield();
    }
  }

  static void relax() {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("isb");
#endif
  }

  static int thread_number() {
#ifdef _OPENMP
    return omp_get_thread_num();
#else
    return 0;
#endif
  }

  static constexpr int kSpins = 1 << 13;
  static inline thread_local Crew* led_ = nullptr;  // by this thread

  alignas(64) std::atomic<Task*> task_{nullptr};
  std::atomic<unsigned> tasks_{0};
  std::atomic<bool> dismissed_{false};
  alignas(64) std::atomic<int> helpers_{0};
};

}  // namespace fastseg
