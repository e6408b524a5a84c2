// Direct convolution, as a matrix product whose rows are read from the input through a table of addresses.
#pragma once

#include "addresses.h"
#include "finish.h"
#include "products.h"

namespace fastseg::cpu {
namespace {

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
    for (int i = 0; i < count_; ++i) pixels_ += patches_[i].area();
    int64_t inputs = 0;
    for (int t = 0; t < job_.term_count; ++t)
      windows_[t].find(patches_, count_), inputs += int64_t{windows_[t].runs} * windows_[t].length;
    for (int index = layout_.first_panel(share); index < layout_.end_panel(share); ++index) {
      const Panel panel = layout_.panel(index);
      run(panel, reinterpret_cast<const float*>(job_.filters.weights) + panel.before * inputs,
          depthwise_ || index == layout_.first_panel(share) || (panel.first == 0 && job_.terms[0].group_step));
    }
  }

 private:
  // A chunk of the weights stays in the cache while every pixel of the block meets it, and the next one arrives.
  void run(const Panel& panel, const float* weights, bool new_inputs) const {
    const int chunk = job_.share.slab;
    const Finish finish(job_, panel);
    // Patches that are not pooled follow one another along the rows.
    const Ending ending = finish.ending(patches_->n, patches_->rows.first, patches_->columns.first, 1);
    bool adds = false;
    for (int t = 0; t < job_.term_count; ++t) {
      const Windows& windows = windows_[t];
      const int64_t channel = depthwise_ ? panel.first : panel.group * job_.terms[t].group_step;
      const int together = depthwise_ ? windows.runs : evenly(windows.runs, most(chunk / windows.length, 1));
      const int piece = evenly(windows.length, chunk);
      for (int run = 0; run < windows.runs; run += together) {
        for (int k = 0; k < windows.length; k += piece, adds = true) {
          const int runs = least(together, windows.runs - run), length = least(piece, windows.length - k);
          const int size = runs * length * panel.width;
          Product product{
              windows.table + run * windows.stride, windows.stride, channel + k, runs, length, weights, sums_, adds};
          weights += size;
          product.next_weights = {weights, size, int64_t{parts(pixels_, kRows)} * runs * length};
          product.next_inputs.address = reinterpret_cast<uintptr_t>(sums_);
          const bool last_run = run + runs == windows.runs;
          const bool last = t + 1 == job_.term_count && last_run && k + length == windows.length;
          product.ending = last && finish.is_usual() ? &ending : nullptr;
          // Short sums go several blocks at a time, and long ones skip the taps that lie in the padding.
          const int stride = kRows * most(least(8, 4 * kPanel * kLanes / size), 1);
          const Patch* waiting = patches_;
          for (int first = 0, stored = 0; first < pixels_; first += stride) {
            const int end = least(first + stride, pixels_);
            if (new_inputs && last_run)
              windows.fetch_after(first, end - first, 2 * stride, channel + k, depthwise_ ? panel.width : length);
            if (last) finish.fetch(ending, first + 2 * (stride - kRows), end - first);
            if (last || !adds || runs > 1 || !windows.only_padding(run, first, end))
              multiply(product, first, end, panel.width, depthwise_);
            // A patch is finished while its sums are in the nearest cache.
            for (; last && !product.ending && stored < end && stored + waiting->area() <= end;
                 stored += waiting++->area())
              finish(*waiting, sums_ + int64_t{stored} * panel.width, waiting->columns.count);
          }
        }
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
