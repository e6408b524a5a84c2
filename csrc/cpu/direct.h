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
        narrow_(job_.method == Method::narrow),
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
  // Some inputs of one term. Their weights stay in the cache while every pixel of the block meets them.
  struct Slab {
    const Windows& windows;
    int run;
    bool fetches, last;  // whether it is the first to read some of the input, and whether it ends the sums
    Product product;
  };

  void run(const Panel& panel, const float* weights, bool new_inputs) const {
    const Finish finish(job_, panel);
    bool adds = false;
    for (int t = 0; t < job_.term_count; ++t) {
      const Windows& windows = windows_[t];
      const int64_t channel = depthwise_ ? panel.first : panel.group * job_.terms[t].group_step;
      const int slab = depthwise_ || narrow_ ? windows.runs * windows.length : job_.share.slab;
      const int together = evenly(windows.runs, most(slab / windows.length, 1)), piece = evenly(windows.length, slab);
      for (int run = 0; run < windows.runs; run += together) {
        for (int k = 0; k < windows.length; k += piece, adds = true) {
          const int runs = least(together, windows.runs - run), length = least(piece, windows.length - k);
          const bool last_run = run + runs == windows.runs;
          const bool last = t + 1 == job_.term_count && last_run && k + length == windows.length;
          const Product product{
              windows.table + run * windows.stride, windows.stride, channel + k, runs, length, weights, sums_, adds};
          sweep({windows, run, new_inputs && last_run, last, product}, finish, panel.width);
          weights += runs * length * panel.width;
        }
      }
    }
  }

  FASTSEG_PIXEL void sweep(Slab slab, const Finish& finish, int width) const {
    Product& product = slab.product;
    const int size = product.runs * product.length * (narrow_ ? job_.filters.channels : width);
    product.next_weights = {product.weights + size, size,
                            int64_t{parts(pixels_, kRows)} * product.runs * product.length};
    product.next_inputs.address = reinterpret_cast<uintptr_t>(sums_);  // nothing: the inputs are not one stream
    // Patches that are not pooled follow one another along the rows.
    const Ending ending = finish.ending(patches_->n, patches_->rows.first, patches_->columns.first, 1);
    product.ending = slab.last && finish.is_usual() ? &ending : nullptr;
    const bool may_skip = !slab.last && product.adds && product.runs == 1;
    // The shorter the sums, the more pixels go at a time, and the further ahead their memory is asked for.
    const int stride = kRows * most(least(8, 4 * kPanel * kLanes / size), 1);
    const Patch* waiting = patches_;
    for (int first = 0, stored = 0; first < pixels_; first += stride) {
      const int end = least(first + stride, pixels_);
      if (slab.fetches)
        slab.windows.fetch_after(first, end - first, 2 * stride, product.offset, depthwise_ ? width : product.length);
      if (slab.last) finish.fetch(ending, first + 2 * (stride - kRows), end - first);
      if (narrow_)
        with_constant<4>(job_.filters.channels,
                         [&](auto outputs) FASTSEG_INLINE { multiply_narrow<outputs.value>(product, first, end); });
      else if (!may_skip || !slab.windows.only_padding(slab.run, first, end))
        multiply(product, first, end, width, depthwise_);
      // A patch is finished while its sums are in the nearest cache.
      while (slab.last && !product.ending && stored < end && stored + waiting->area() <= end) {
        finish(*waiting, sums_ + int64_t{stored} * width, waiting->columns.count);
        stored += waiting++->area();
      }
    }
  }

  const Layout& layout_;
  const Convolution& job_;
  const bool depthwise_, narrow_;
  const int most_pixels_;
  Patch* const patches_;
  float* const sums_;
  const Windows windows_[2];
  int count_ = 0, pixels_ = 0;
};

}  // namespace
}  // namespace fastseg::cpu
