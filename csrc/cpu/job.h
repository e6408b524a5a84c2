// A convolution on the CPU, as plain data. docs/cpu.md has the design, and kernels/cpu.py makes the choices.
#pragma once

#include <cstddef>

#include "../steps.h"

namespace fastseg::cpu {

enum class Method { direct, depthwise, narrow, winograd };

// How a window moves along one axis.
struct Slide {
  int taps, stride, padding, dilation;
};

// One convolution of the sum. Group g reads `depth` channels, from g * group_step on.
struct Term {
  Image in;
  Slide down, across;
  int depth, group_step;
};

// Each group's `channels` outputs are cut into panels, as wide as the registers hold. A panel's weights lie in
// the order of use, [position or tap][input][output], with the outputs padded to whole vectors.
struct Filters {
  uintptr_t weights, bias;
  int groups, channels;
};

// In a deconvolution each group is a phase of the stride: its pixel i is the result's i * count + phase - padding.
struct Phases {
  int count, padding;
};

// Along one axis: how many sums there are, the max pool over them, and how many stored pixels make a patch.
struct Axis {
  int size;
  Slide pool;
  Phases phases;
  int patch;
};

// What becomes of a sum: pool(steps(sum + bias)), or sum + bias + skip, and then the bounds.
struct Result {
  Image out;
  int64_t row_stride, image_stride;  // `out` may be a rectangle of a larger buffer
  Image skip;
  float low, high;
  const Step* steps;
  int step_count;
};

// A thread takes a block of patches and some of the panels at a time, and a slab of the inputs of their sums.
struct Share {
  int patches, panels, slab;
};

struct Convolution {
  Method method;
  int fold;  // Winograd takes fold x fold pixels as one
  Term terms[2];
  int term_count;
  Filters filters;
  Axis rows, columns;
  Result result;
  Share share;
};

// The kernels, as compiled for one instruction set.
struct Kernels {
  const char* name;
  int lanes, panel;  // the floats in a vector, and in a whole panel
  int (*shares)(const Convolution&);
  size_t (*scratch_bytes)(const Convolution&);
  void (*run)(const Convolution&, int share, char* scratch);
};

// Those that this processor can run, the fastest first, and then a null.
const Kernels* const* supported_kernels();

void convolve(const Kernels& kernels, const Convolution& job, int threads);

}  // namespace fastseg::cpu
