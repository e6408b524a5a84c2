// A job is one kernel's arguments. Its `dispatch` picks the function for the job's types and hands it to
// one of these loops, which are all that the CPU and the GPU write apart:
//
//   each.pixel(f, images, rows, columns)   calls f(n, y, x)
//   each.block(f, count)                   calls f(index, shared, team). `team.each(count, g)` shares the calls
//                                          g(i) among the block's threads and waits for them all.
//   each.item(f, count)                    calls f(index), with a GPU's thread for each
//   each.strip(f, count, values)           on a CPU only, calls f(lanes, index) with its widest vectors.
//                                          `values` is about how many all the calls read.
#pragma once

#include <string>
#include <variant>

#include "across.h"
#include "group_norm.h"
#include "hopper/job.h"
#include "mask.h"
#include "overlay.h"
#include "pointwise.h"
#include "preprocess.h"
#include "pyramid.h"
#include "windows.h"

namespace fastseg {

using Job = std::variant<ViewJob, WindowJob, DenseJob, StatisticsJob, GroupNormJob, AcrossJob, WinnersJob, UnpoolJob,
                         ChannelsJob, PreprocessJob, MaskJob, OverlayJob, PyramidJob, RgbJob>;

struct Queue {
  uintptr_t stream;
  bool dependent;  // whether a kernel may start while the previous one still runs; needs sm_90
};

void run_on_cpu(const Job& job, int threads);
void limit_vectors(int bits);  // to 128, 256 or 512, so that one machine can test the code of others
void run_on_gpu(const Job& job, int device, const Queue& queue);
void convolve_on_hopper(const hopper::ConvJob& job, int device, uintptr_t stream);

// Why `run_on_gpu` cannot work on this device, or "" if it can.
std::string gpu_problem(int device);

}  // namespace fastseg
