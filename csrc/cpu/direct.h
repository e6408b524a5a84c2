// Direct convolution, as a matrix product whose rows are read from the input through a table of addresses.
#pragma once

#include "finish.h"
#include "products.h"

namespace fastseg::cpu {
namespace {

// Where each pixel of a block finds its inputs for one term: [run][pixel]. A run is one tap's channels or, if
// those are few and lie side by side, a whole row of taps.
class Windows {
 public:
  Windows(const Term& term, bool joins, int pixels, Scratch& scratch)
      : term_(term),
        taps_(joins && term.depth <= 16 && term.depth == term.in.pitch && term.across.dilation == 1 ? term.across.taps : 1),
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
      const int top = run / runs_in_row * down.dilation - down.padding, left = run % runs_in_row * across.dilation - across.padding;
      const float** entry = table + run * stride;
      for (const Patch* patch = patches; patch < patches + count; ++patch) {
        // The pixels from `begin` to `end` of each row have their whole run inside the input.
        const int columns = patch->columns.count, x = patch->columns.first * across.stride + left;
        const int begin = x < 0 ? least(parts(-x, across.stride), columns) : 0, room = in.width - taps_ - x;
        const int end = room >= (columns - 1) * across.stride ? columns : room < 0 ? begin : most(room / across.stride + 1, begin);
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

  bool only_padding(int run, int first) const {
    for (int i = 0; i < kRows; ++i)
      if (table[run * stride + first + i] != zeros_) return false;
    return true;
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

class Direct {
 public:
  Direct(const Layout& layout, Scratch& scratch)
      : layout_(layout),
        job_(layout.job),
        depthwise_(job_.method == Method::depthwise),
        most_pixels_(job_.share.patches * layout.rows.longest() * layout.columns.longest()),
        patches_(scratch.take<Patch>(job_.share.patches)),
        sums_(scratch.take<float>(int64_t{most_pixels_ + kRows} * kPanel)),
        windows_{{job_.terms[0], !depthwise_, most_pixels_, scratch},
                 {job_.terms[job_.term_count - 1], true, job_.term_count > 1 ? most_pixels_ : 0, scratch}} {}

  void run(int share) {
    count_ = layout_.list(share, patches_), pixels_ = 0;
    for (int i = 0; i < count_; ++i) pixels_ += patches_[i].rows.count * patches_[i].columns.count;
    int64_t inputs = 0;
    for (int t = 0; t < job_.term_count; ++t)
      windows_[t].find(patches_, count_), inputs += int64_t{windows_[t].runs} * windows_[t].length;
    for (int index = layout_.first_panel(share); index < layout_.end_panel(share); ++index) {
      const Panel panel = layout_.panel(index);
      run(panel, reinterpret_cast<const float*>(job_.filters.weights) + panel.before * inputs);
    }
  }

 private:
  // A chunk of the weights stays in the cache while every pixel of the block meets it, and the next one arrives.
  void run(const Panel& panel, const float* weights) const {
    const int chunk = job_.share.slab;
    bool adds = false;
    for (int t = 0; t < job_.term_count; ++t) {
      const Windows& windows = windows_[t];
      const int64_t channel = depthwise_ ? panel.first : panel.group * job_.terms[t].group_step;
      const int together = depthwise_ ? windows.runs : parts(windows.runs, parts(windows.runs, most(chunk / windows.length, 1)));
      const int piece = parts(windows.length, parts(windows.length, chunk));
      for (int run = 0; run < windows.runs; run += together) {
        for (int k = 0; k < windows.length; k += piece, adds = true) {
          const int runs = least(together, windows.runs - run), length = least(piece, windows.length - k);
          const int size = runs * length * panel.width;
          Product product{windows.table + run * windows.stride, windows.stride, channel + k, runs, length, weights, sums_, adds};
          weights += size;
          product.next_weights = {weights, size, int64_t{parts(pixels_, kRows)} * runs * length};
          product.next_inputs.address = reinterpret_cast<uintptr_t>(sums_);
          if (t + 1 == job_.term_count && run + runs == windows.runs && k + length == windows.length) {
            multiply_and_finish(product, panel);
            continue;
          }
          for (int first = 0; first < pixels_; first += kRows)
            if (!adds || runs > 1 || !windows.only_padding(run, first))
              multiply(product, first, least(kRows, pixels_ - first), panel.width);
        }
      }
    }
  }

  // Each patch is stored as soon as its sums are whole, and its memory is asked for a few products earlier.
  void multiply_and_finish(Product& product, const Panel& panel) const {
    const Finish finish(job_, panel);
    const Patch *finished = patches_, *fetched = patches_, *const end = patches_ + count_;
    int done = 0, row = 0, column = 0;
    for (int first = 0; first < pixels_; first += kRows) {
      for (int wanted = kRows; wanted > 0 && fetched < end;) {
        const int count = least(wanted, fetched->columns.count - column);
        finish.fetch_row(fetched->n, fetched->rows.first + row, fetched->columns.first + column, count, 1);
        wanted -= count, column += count;
        if (column == fetched->columns.count) column = 0, ++row;
        if (row == fetched->rows.count) row = 0, ++fetched;
      }
      multiply(product, first, least(kRows, pixels_ - first), panel.width, depthwise_);
      for (; finished < end && done + finished->rows.count * finished->columns.count <= first + kRows; ++finished) {
        finish(*finished, sums_ + int64_t{done} * panel.width, finished->columns.count);
        done += finished->rows.count * finished->columns.count;
      }
    }
  }

  const Layout& layout_;
  const Convolution& job_;
  const bool depthwise_;
  const int most_pixels_;
  Patch* const patches_;
  float* const sums_;
  const Windows windows_[2];
  int count_ = 0, pixels_ = 0;
};

}  // namespace
}  // namespace fastseg::cpu
