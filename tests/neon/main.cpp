// Reads a convolution and copies of its memory, runs it on those, and writes the first copy back.
#include <cstdio>
#include <vector>

#include "cpu/job.h"

template <class T>
bool take(T* into, size_t count = 1) {
  return std::fread(into, sizeof(T), count, stdin) == count;
}

int main() {
  using namespace fastseg;
  cpu::Convolution job;
  take(&job);
  std::vector<Step> steps(job.result.step_count);
  take(steps.data(), steps.size());
  job.result.steps = steps.data();

  struct Copy {
    uintptr_t address;
    std::vector<char> bytes;
  };
  std::vector<Copy> copies;
  for (uintptr_t header[2]; take(header, 2); take(copies.back().bytes.data(), header[1]))
    copies.push_back({header[0], std::vector<char>(header[1])});

  const auto move = [&](uintptr_t& address) {
    for (Copy& copy : copies)
      if (address - copy.address < copy.bytes.size())
        return void(address = reinterpret_cast<uintptr_t>(&copy.bytes[address - copy.address]));
  };
  move(job.filters.weights), move(job.filters.bias), move(job.result.out.data), move(job.result.skip.data);
  for (cpu::Term& term : job.terms) move(term.in.data);
  for (Step& step : steps) move(step.operand.data);

  cpu::convolve(**cpu::supported_kernels(), job, 1);
  std::fwrite(copies[0].bytes.data(), 1, copies[0].bytes.size(), stdout);
}
