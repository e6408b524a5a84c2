// The arguments of the Hopper convolution. kernels/hopper.py and its backend work out every number here.
#pragma once

#include <array>

#include "../steps.h"

namespace fastseg::hopper {

constexpr int kMostSteps = 6, kLineBytes = 128;
using Words = Pack<uint32_t, 4>;  // 8 channels in FP16

// An FP16 or INT8 tensor, and the box that one TMA copy moves. The innermost axis comes first.
struct Boxes {
  uintptr_t data;
  std::array<uint64_t, 4> sides;
  std::array<uint64_t, 3> strides;  // of the outer axes, in bytes
  std::array<uint32_t, 4> box, steps;

  int item_bytes() const { return kLineBytes / box[0]; }  // a box is one line deep
};

// One convolution in the sum: the layer's own, or its shortcut. A chunk is one line of input channels.
struct Term {
  int chunks, rows, columns;
  int stride_y, stride_x, dilation_y, dilation_x, top, left;
  bool halo;  // whether one patch, with its border, serves all taps
  int patch_columns, patch_bytes;
  int group_inputs, group_outputs, last_start;  // as in kernels/groups.py; without groups, no inputs

  FASTSEG_PIXEL int first_input(unsigned output) const {
    return group_inputs ? least(output / group_outputs * group_inputs / 8 * 8, last_start) : 0;
  }
};

// A warpgroup sums a part: `blocks` x 8 rows and 8 columns of pixels, by `channels`.
struct Tile {
  int groups, blocks, channels;
  int splits;      // how many thread blocks, in one cluster, share each sum
  bool alternate;  // the groups take tiles in turns; otherwise a tile is their parts, one below the other
  int down, across, channel_tiles, count;
  // 1 in a transposed convolution of stride 2, where a tile takes every other pixel of every other row. Each
  // of these four phases is a convolution with weights of its own.
  int doubled;
  bool int8;  // whether the inputs and weights are, so that the sums are INT32

  // In the output, of pixels that lie this far apart in a tile.
  FASTSEG_PIXEL int apart(int pixels) const { return pixels << doubled; }
};

// A window of 1 is no pool. A part gives `rows` x `columns` output pixels.
struct Pool {
  int window, stride, padding, rows, columns;
};

// Byte offsets in shared memory. Each group has its own staging, sums and factors.
struct Shared {
  int weights, weight_stages, patches, patch_stages, patch_slot;
  int staging, staging_slot, sums, factors, barriers, bytes;
};

struct Finish {
  uintptr_t bias;     // floats, padded to whole tiles. For INT32 sums, each follows its channel's scale.
  int height, width;  // before the pool
  bool skip;          // whether a skip arrives in the staging, to be added first
  bool relu_first;    // or rather after a ReLU, which needs the whole sum in one block
  bool in_registers;  // whether `steps` is at most one common activation, which needs no FP32 sums in memory
  bool by_tma;        // whether a tile leaves as it is, in one copy; otherwise threads store it
  Pool pool;
  Image out;
  int row_stride, image_stride;  // of `out`, in pixels
  Image cells;                   // FP32 sums of 8 x 8 pixels, times `cell_scale`; or null
  float cell_scale;
  uintptr_t overflow;  // an int that is set if a value does not fit FP16, or null
  float per_scale;     // the levels in one unit of an INT8 result, or 0
  float skip_scale;    // of an INT8 skip, or 0
  float operand_scales[kMostSteps];
  Steps<kMostSteps> steps;

  FASTSEG_PIXEL bool has(int y, int x) const { return unsigned(y) < unsigned(height) && unsigned(x) < unsigned(width); }
};

struct Problem {
  Tile tile;
  Shared shared;
  Finish finish;
  bool settled;  // whether the inputs of the terms are complete before the previous kernel is
  int term_count;
  Term terms[2];
};

struct ConvJob {
  Problem problem;
  Boxes weights, out, skip;  // those that are not used have no data
  int thread_blocks;
  Boxes inputs[2];
};

}  // namespace fastseg::hopper
