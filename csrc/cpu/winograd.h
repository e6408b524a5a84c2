// Winograd convolution of a block of tiles: transform them, multiply at each of 36 positions, and transform back.
#pragma once

#include "finish.h"
#include "products.h"
#include "transforms.h"

namespace fastseg::cpu {
namespace {

// A strided convolution is a plain one on folded pixels, each of which holds stride x stride of the input's.
class Winograd {
 public:
  Winograd(const Layout& layout, Scratch& scratch)
      : layout_(layout),
        job_(layout.job),
        term_(job_.terms[0]),
        fold_(term_.down.stride),
        side_(kSide + 1 - parts(term_.down.taps, fold_)),
        depth_(term_.depth * fold_ * fold_),
        slab_(least(job_.share.slab, whole(depth_, kLanes))),
        down_(parts(layout.rows.longest(), side_)),
        across_(parts(layout.columns.longest(), side_)),
        most_tiles_(whole(job_.share.patches * down_ * across_, 2)),
        // An odd number of lines, so that the positions fall in different sets of the cache.
        input_stride_((parts(most_tiles_ * slab_, kLine) | 1) * kLine),
        product_stride_((parts(most_tiles_ * kPanel, kLine) | 1) * kLine),
        patches_(scratch.take<Patch>(job_.share.patches)),
        table_(scratch.take<const float*>(most_tiles_)),
        zeros_(scratch.take<float>(slab_)),
        folded_(scratch.take<float>(fold_ > 1 ? (down_ * side_ + kSide) * (across_ * side_ + kSide) * depth_ + kLanes : 0)),
        sums_(scratch.take<float>(down_ * across_ * side_ * side_ * kPanel)),
        inputs_(scratch.take<float>(kPositions * input_stride_)),
        products_(scratch.take<float>(kPositions * product_stride_ * (depth_ > slab_ ? job_.share.panels : 1))) {}

  void run(int share) {
    count_ = layout_.list(share, patches_);
    std::memset(zeros_, 0, sizeof(float) * slab_);
    for (int i = 0; i < most_tiles_; ++i) table_[i] = inputs_ + i * slab_;
    const int first = layout_.first_panel(share), end = layout_.end_panel(share);
    for (int k = 0; k < depth_; k += slab_) {
      const int length = least(slab_, depth_ - k);
      for (int index = first; index < end; ++index) {
        const Panel panel = layout_.panel(index);
        if (index == first || panel.first == 0) transform(panel.group * term_.group_step + k, length);
        float* products = products_ + (depth_ > slab_ ? (index - first) * kPositions * product_stride_ : 0);
        multiply_positions(panel, k, length, products);
        if (k + length == depth_) restore(panel, products);
      }
    }
  }

 private:
  FASTSEG_APART void transform(int channel, int length) {
    const Image in = term_.in;
    tiles_ = 0;
    for (const Patch* patch = patches_; patch < patches_ + count_; ++patch) {
      const auto [n, rows, columns] = *patch;
      const int top = rows.first * fold_ - term_.down.padding, left = columns.first * fold_ - term_.across.padding;
      const int width = whole(columns.count, side_) + kSide - side_;
      if (fold_ > 1) fold(n, top, left, whole(rows.count, side_) + kSide - side_, width);
      for (int row = 0; row < rows.count; row += side_) {
        for (int column = 0; column < columns.count; column += side_) {
          float* to = inputs_ + tiles_++ * slab_;
          const int y = top + row * rows.step, x = left + column * columns.step;
          if (fold_ > 1) {
            transform_inside(folded_ + (row * width + column) * depth_ + channel, width * depth_, depth_, length, to);
          } else if (in.has(y, x) && in.has(y + (kSide - 1) * rows.step, x + (kSide - 1) * columns.step)) {
            const int64_t pitch = in.pitch;
            transform_inside(in.at<float>(n, y, x) + channel, rows.step * pitch * in.width, columns.step * pitch, length, to);
          } else {
            const float* pixels[kSide][kSide];
            for (int i = 0; i < kSide; ++i) {
              for (int j = 0; j < kSide; ++j) {
                const int at_y = y + i * rows.step, at_x = x + j * columns.step;
                pixels[i][j] = in.has(at_y, at_x) ? in.at<float>(n, at_y, at_x) + channel : zeros_;
              }
            }
            transform_tile([&](int i, int j) FASTSEG_INLINE { return pixels[i][j]; }, length, to, input_stride_);
          }
        }
      }
    }
  }

  FASTSEG_APART void transform_inside(const float* from, int64_t down, int64_t across, int length, float* to) const {
    transform_tile([=](int y, int x) FASTSEG_INLINE { return from + y * down + x * across; }, length, to, input_stride_);
  }

  // Each copy is whole vectors, and the next one overwrites what it wrote too much.
  void fold(int n, int top, int left, int height, int width) const {
    const Image in = term_.in;
    const int channels = term_.depth, fold = fold_;
    float* to = folded_;
    for (int y = top; y < top + height * fold; y += fold)
      for (int x = left; x < left + width * fold; x += fold)
        for (int i = 0; i < fold; ++i)
          for (int j = 0; j < fold; ++j, to += channels)
            for (int c = 0; c < channels; c += kLanes)
              put(to + c, in.has(y + i, x + j) ? get(in.at<float>(n, y + i, x + j) + c) : Vector{});
  }

  // While one position is multiplied, the next one's weights and inputs arrive.
  void multiply_positions(const Panel& panel, int k, int length, float* products) const {
    const float* weights = reinterpret_cast<const float*>(job_.filters.weights) + panel.before * kPositions * depth_ + k * panel.width;
    const int64_t weight_stride = int64_t{depth_} * panel.width, inputs = parts(tiles_, kRows) * length;
    Product product{table_, 0, 0, 1, length, weights, products, k > 0};
    const Ahead next_weights(weights, length * panel.width, inputs), next_inputs(inputs_, tiles_ * slab_, inputs);
    for (int position = 0; position < kPositions; ++position) {
      product.offset = position * input_stride_, product.weights = weights + position * weight_stride;
      product.sums = products + position * product_stride_;
      product.next_weights = next_weights, product.next_inputs = next_inputs;
      product.next_weights.address += sizeof(float) * (position + 1) * weight_stride;
      product.next_inputs.address += sizeof(float) * ((position + 1) % kPositions) * input_stride_;
      for (int first = 0; first < tiles_; first += kRows) multiply(product, first, least(kRows, tiles_ - first), panel.width);
    }
  }

  FASTSEG_APART void restore(const Panel& panel, const float* products) const {
    const Finish finish(job_, panel);
    for (const Patch* patch = patches_; patch < patches_ + count_; ++patch) {
      if (const Patch* next = patch + 1; next < patches_ + count_)
        for (int row = 0; row < next->rows.count; ++row)
          finish.fetch_row(next->n, next->rows.first + row * next->rows.step, next->columns.first, next->columns.count, next->columns.step);
      const int pitch = whole(patch->columns.count, side_);
      for (int row = 0; row < patch->rows.count; row += side_) {
        for (int column = 0; column < pitch; column += side_, products += panel.width) {
          with_constant<3>(side_ - 1, [&](auto less_one) FASTSEG_INLINE {
            restore_tile<less_one.value + 1>(products, product_stride_, panel.width, sums_ + (row * pitch + column) * panel.width, pitch * panel.width);
          });
        }
      }
      finish(*patch, sums_, pitch);
    }
  }

  const Layout& layout_;
  const Convolution& job_;
  const Term& term_;
  const int fold_, side_;    // of a folded pixel, and of a tile of sums
  const int depth_, slab_;   // a folded pixel's channels, and how many of them are transformed at a time
  const int down_, across_;  // the most tiles in a patch
  const int most_tiles_;
  const int64_t input_stride_, product_stride_;  // from one position's matrix to the next
  Patch* const patches_;
  const float** const table_;
  float *const zeros_, *const folded_, *const sums_, *const inputs_, *const products_;
  int count_ = 0, tiles_ = 0;
};

}  // namespace
}  // namespace fastseg::cpu
