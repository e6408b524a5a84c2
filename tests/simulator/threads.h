// A cluster's threads as fibres on one CPU thread, in a seeded order that lets any of them fall far behind.
#pragma once

#include <setjmp.h>
#include <ucontext.h>

#include <functional>
#include <memory>
#include <random>
#include <stdexcept>
#include <string>
#include <vector>

namespace simulator {

inline std::mt19937 dice;
inline std::string fault;  // the first

inline void require(bool holds, const char* otherwise) {
  if (!holds && fault.empty()) fault = otherwise;
}

struct Fibre {
  static constexpr int kStackBytes = 1 << 16;

  std::unique_ptr<char[]> stack{new char[kStackBytes]};
  jmp_buf resume;
  const int* watched = nullptr;  // the fibre sleeps until this differs from `seen`
  int seen = 0;
  bool started = false, done = false;

  bool can_run() const { return !done && (!watched || *watched != seen); }
};

inline std::vector<Fibre> fibres;
inline int current;
inline jmp_buf scheduler;

inline void sleep_while(const int& value, int is) {
  Fibre& fibre = fibres[current];
  fibre.watched = &value, fibre.seen = is;
  if (value == is && !_setjmp(fibre.resume)) _longjmp(scheduler, 1);
}

struct Meeting {
  int present = 0, generation = 0;

  // The last to arrive does `then`. Returns the generation to wait out.
  template <class Then>
  int arrive(int size, Then then) {
    if (++present < size) return generation;
    then(), present = 0;
    return generation++;
  }
  template <class Then = void (*)()>
  void attend(int size, Then then = [] {}) {
    sleep_while(generation, arrive(size, then));
  }
};

// Only the start uses ucontext, whose every switch is a system call.
[[gnu::noinline]] inline void resume(int index, const std::function<void()>& body) {
  static const std::function<void()>* entry;
  Fibre& fibre = fibres[current = index];
  if (_setjmp(scheduler)) return;
  if (fibre.started) _longjmp(fibre.resume, 1);
  fibre.started = true, entry = &body;
  ucontext_t start;
  getcontext(&start);
  start.uc_stack.ss_sp = fibre.stack.get(), start.uc_stack.ss_size = Fibre::kStackBytes;
  makecontext(&start, [] { (*entry)(), fibres[current].done = true, _longjmp(scheduler, 1); }, 0);
  setcontext(&start);
}

// `event(must)` lets the hardware finish something. With `must`, no thread can go on unless it does.
inline void run_threads(int count, const std::function<void()>& body, const std::function<bool(bool)>& event) {
  fibres.resize(count);
  for (Fibre& fibre : fibres) fibre.watched = nullptr, fibre.started = fibre.done = false;
  std::vector<unsigned> slowness(count / 32);
  for (unsigned& one_turn_in : slowness) one_turn_in = 1 << dice() % 3 * 2;
  for (int left = count; left && fault.empty();) {
    bool any_can_run = false;
    for (int warp = 0; warp < count / 32; ++warp) {
      const bool its_turn = dice() % slowness[warp] == 0;
      for (int i = 32 * warp; i < 32 * warp + 32 && (its_turn || !any_can_run); ++i) {
        if (!fibres[i].can_run()) continue;
        any_can_run = true;
        if (its_turn) resume(i, body), left -= fibres[i].done;
      }
    }
    require(event(!any_can_run) || any_can_run, "deadlock");
  }
  if (!fault.empty()) throw std::runtime_error(fault);
}

}  // namespace simulator
