// Winograd convolution of a block of tiles: transform them, multiply at each of 36 positions, and transform back.
#pragma once

#include "finish.h"
#include "products.h"
#include "tiles.h"

namespace fastseg::cpu {
namespace {

class Winograd {
 public:
  Winograd(const Layout& layout, Scratch& scratch)
      : layout_(layout),
        job_(layout.job),
        tiles_(layout, scratch),
        in_slabs_(tiles_.depth > tiles_.slab),
        stride_(unaliased(tiles_.room * kPanel)),
        patches_(scratch.take<Patch>(job_.share.patches)),
        next_patches_(scratch.take<Patch>(job_.share.patches)),
        table_(scratch.take<const float*>(tiles_.room)),
        sums_(scratch.take<float>(tiles_.down.covered(layout.rows.longest()) *
                                  tiles_.across.covered(layout.columns.longest()) * kPanel)),
        products_(scratch.take<float>(kPositions * stride_ * (in_slabs_ ? job_.share.panels : 1))) {}

  void run(int share) {
    count_ = layout_.list(share, patches_);
    // Deeper tiles would leave the cache before their turn.
    next_count_ =
        job_.fold == 1 && job_.filters.groups == 1 && tiles_.depth <= 256 ? layout_.list(share + 1, next_patches_) : 0;
    for (int i = 0; i < tiles_.room; ++i) table_[i] = tiles_.inputs + i * tiles_.slab;
    const int first = layout_.first_panel(share), end = layout_.end_panel(share);
    for (int k = 0; k < tiles_.depth; k += tiles_.slab) {
      const int length = least(tiles_.slab, tiles_.depth - k);
      for (int index = first, rows = 0; index < end; ++index) {
        const Panel panel = layout_.panel(index);
        if (index == first || panel.first == 0)
          rows = tiles_.transform(patches_, count_, panel.group * job_.terms[0].group_step + k, length);
        float* products = products_ + (in_slabs_ ? (index - first) * kPositions * stride_ : 0);
        const Finish finish(job_, panel);
        const bool last = k + length == tiles_.depth;
        multiply_positions(panel, rows, k, length, products, [&](int patch, int part) FASTSEG_INLINE {
          if (last && patch < count_) finish.fetch_rows(patches_[patch], part, kSide);
          if (index + 1 == end && patch < next_count_) tiles_.fetch_rows(next_patches_[patch], part);
        });
        if (last) restore(finish, panel.width, products);
      }
    }
  }

 private:
  // While one position is multiplied, the next one's weights and inputs arrive. There are six products for each
  // tile, and with each goes a sixth of the pixels that the transforms will touch: `fetch(patch, part)`.
  template <class Fetch>
  FASTSEG_PIXEL void multiply_positions(const Panel& panel, int rows, int k, int length, float* products,
                                        Fetch fetch) const {
    const int64_t weight_stride = int64_t{tiles_.depth} * panel.width, inputs = parts(rows, kRows) * length;
    const float* weights = reinterpret_cast<const float*>(job_.filters.weights) +
                           panel.before * kPositions * tiles_.depth + k * panel.width;
    Product product{table_, 0, 0, 1, length, weights, products, k > 0};
    const Ahead next_weights(weights, length * panel.width, inputs),
        next_inputs(tiles_.inputs, rows * tiles_.slab, inputs);
    for (int position = 0, turn = 0, wait = 0; position < kPositions; ++position) {
      product.offset = position * tiles_.stride, product.weights = weights + position * weight_stride;
      product.sums = products + position * stride_;
      product.next_weights = next_weights, product.next_inputs = next_inputs;
      product.next_weights.address += sizeof(float) * (position + 1) * weight_stride;
      product.next_inputs.address += sizeof(float) * ((position + 1) % kPositions) * tiles_.stride;
      for (int first = 0; first < rows; first += kRows) {
        if (--wait < 0) fetch(turn / kSide, turn % kSide), ++turn, wait = rows / count_ - 1;
        multiply(product, first, least(first + kRows, rows), panel.width);
      }
    }
  }

  FASTSEG_APART void restore(const Finish& finish, int width, const float* products) const {
    const Tiling down = tiles_.down, across = tiles_.across;
    for (const Patch* patch = patches_; patch < patches_ + count_; ++patch) {
      const int pitch = across.covered(patch->columns.count);
      for (int row = 0; row < patch->rows.count; row = down.next(row)) {
        for (int column = 0; column < patch->columns.count; column = across.next(column), products += width) {
          with_constant<4>(down.side - 1, [&](auto less_one) FASTSEG_INLINE {
            restore_tile<less_one.value + 1>(products, stride_, width, sums_ + (row * pitch + column) * width,
                                             down.spacing * pitch * width, across.spacing * width);
          });
        }
      }
      finish(*patch, sums_, pitch);
    }
  }

  const Layout& layout_;
  const Convolution& job_;
  const Tiles tiles_;
  const bool in_slabs_;   // whether every panel's products wait for a later slab
  const int64_t stride_;  // from one position's products to the next
  Patch *const patches_, *const next_patches_;
  const float** const table_;
  float *const sums_, *const products_;
  int count_ = 0, next_count_ = 0;
};

}  // namespace
}  // namespace fastseg::cpu
