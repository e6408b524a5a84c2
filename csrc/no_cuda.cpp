// Stands in for the .cu files in a build without nvcc.
#include <stdexcept>

#include "jobs.h"

namespace fastseg {

std::string gpu_problem(int) {
  return "fastseg was built without CUDA; reinstall it on Linux without FASTSEG_CUDA=0, or with nvcc on PATH";
}

void run_on_gpu(const Job&, int device, const Queue&) { throw std::runtime_error(gpu_problem(device)); }

void convolve_on_hopper(const hopper::ConvJob&, int device, uintptr_t) {
  throw std::runtime_error(gpu_problem(device));
}

}  // namespace fastseg
