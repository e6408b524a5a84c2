// The table of addresses through which a direct convolution reads its input.
#pragma once

#include "patches.h"

namespace fastseg::cpu {
namespace {

// Where each pixel of a block finds its inputs for one term: [run][pixel]. A run is one tap's channels or, if
// those are few and lie side by side, a whole row of taps.
class Windows {
 public:
  Windows(const Term& term, bool joins, int pixels, Scratch& scratch)
      : term_(term),
        taps_(joins && term.depth <= 16 && term.depth == term.in.pitch && term.across.dilation == 1 ? term.across.taps
                                                                                                    : 1),
        runs(term.down.taps * term.across.taps / taps_),
        length(taps_ * term.depth),
        stride(pixels + kRows),
        table(scratch.take<const float*>(runs * stride)),
        zeros_(scratch.take<float>(taps_ * term.in.channels + kPanel)),
        edges_(scratch.take<float>(taps_ > 1 ? runs * stride * length : 0)) {}

  void find(const Patch* patches, int count) const {
    std::memset(zeros_, 0, sizeof(float) * (taps_ * term_.in.channels + kPanel));
    const Image in = term_.in;
    const Slide down = term_.down, across = term_.across;
    const int runs_in_row = across.taps / taps_;
    float* edge = edges_;
    for (int run = 0; run < runs; ++run) {
      const int top = run / runs_in_row * down.dilation - down.padding,
                left = run % runs_in_row * across.dilation - across.padding;
      const float** entry = table + run * stride;
      for (const Patch* patch = patches; patch < patches + count; ++patch) {
        // The pixels from `begin` to `end` of each row have their whole run inside the input.
        const int columns = patch->columns.count, x = patch->columns.first * across.stride + left;
        const int begin = x < 0 ? least(parts(-x, across.stride), columns) : 0, room = in.width - taps_ - x;
        const int end = room >= (columns - 1) * across.stride ? columns
                        : room < 0                            ? begin
                                                              : most(room / across.stride + 1, begin);
        for (int row = 0; row < patch->rows.count; ++row, entry += columns) {
          const int y = (patch->rows.first + row) * down.stride + top;
          if (!in.has(y, 0)) {
            for (int i = 0; i < columns; ++i) entry[i] = zeros_;
            continue;
          }
          const float* line = in.at<float>(patch->n, y, 0);
          for (int i = 0; i < begin; ++i) entry[i] = at_edge(line, x + i * across.stride, edge);
          int64_t offset = int64_t{x + begin * across.stride} * in.pitch;
          for (int i = begin; i < end; ++i, offset += int64_t{across.stride} * in.pitch) entry[i] = line + offset;
          for (int i = end; i < columns; ++i) entry[i] = at_edge(line, x + i * across.stride, edge);
        }
      }
      for (int i = 0; i < kRows; ++i) entry[i] = zeros_;
    }
  }

  bool only_padding(int run, int first, int end) const {
    for (int i = first; i < end; ++i)
      if (table[run * stride + i] != zeros_) return false;
    return true;
  }

  // Asks for some channels of the pixels that the windows `lead` after these will be the first to read.
  FASTSEG_PIXEL void fetch_after(int first, int pixels, int lead, int channel, int count) const {
    const float* last_tap = table[(runs - 1) * stride + first];
    if (last_tap == zeros_) return;
    const int64_t pixel = sizeof(float) * term_.in.pitch, step = term_.across.stride;
    uintptr_t line = reinterpret_cast<uintptr_t>(last_tap + channel) + lead * step * pixel;
    for (int row = 0; row < least(term_.down.stride, term_.down.taps); ++row, line -= pixel * term_.in.width) {
      if (count >= term_.in.pitch && term_.across.taps >= step)
        fetch(line, pixels * step * term_.in.pitch);
      else
        for (int i = 0; i<pixels * step; i += term_.across.taps> 1 ? 1 : step) fetch(line + i * pixel, count);
    }
  }

 private:
  // A run that is partly padding is copied.
  FASTSEG_APART const float* at_edge(const float* line, int x, float*& edge) const {
    const int begin = most(-x, 0), end = least(term_.in.width - x, taps_), depth = term_.depth;
    if (begin >= end) return zeros_;
    std::memset(edge, 0, sizeof(float) * length);
    std::memcpy(edge + begin * depth, line + (x + begin) * depth, sizeof(float) * (end - begin) * depth);
    return (edge += length) - length;
  }

  const Term& term_;
  const int taps_;  // in a run

 public:
  const int runs, length;
  const int64_t stride;
  const float** const table;

 private:
  float *const zeros_, *const edges_;
};

}  // namespace
}  // namespace fastseg::cpu
