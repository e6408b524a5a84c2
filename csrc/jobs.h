// A job is one kernel's arguments. Its `dispatch` picks the per-pixel function for the job's types and
// hands it to a loop over (image, row, column), which is all that the CPU and the GPU write apart.
#pragma once

#include <string>
#include <variant>

#include "mask.h"
#include "overlay.h"
#include "preprocess.h"

namespace fastseg {

using Job = std::variant<PreprocessJob, MaskJob, OverlayJob>;

void run_on_cpu(const Job& job, int threads);
void run_on_gpu(const Job& job, int device, uintptr_t stream);

// Why `run_on_gpu` cannot work on this device, or "" if it can.
std::string gpu_problem(int device);

}  // namespace fastseg
