// Where Winograd's tiles lie in a patch, and the way from the input to their transforms.
#pragma once

#include "patches.h"
#include "transforms.h"

namespace fastseg::cpu {
namespace {

// A tile has `side` sums along each axis, which lie `spacing` apart in its patch. So tiles may interleave.
struct Tiling {
  int side, spacing;

  int count(int sums) const { return interleaved(sums, side, spacing); }
  int next(int first) const {
    return spacing > 1 && (first + 1) % spacing ? first + 1 : first + 1 + (side - 1) * spacing;
  }
  int covered(int sums) const { return whole(sums, side * spacing); }
  int read(int sums) const { return covered(sums) + (kSide - side) * spacing; }
};

// A long or strided window is a short one on folded pixels, each of which holds fold x fold of the input's.
class Tiles {
 public:
  Tiles(const Layout& layout, Scratch& scratch)
      : term_(layout.job.terms[0]),
        fold_(layout.job.fold),
        depth(term_.depth * fold_ * fold_),
        slab(least(layout.job.share.slab, whole(depth, kLanes))),
        down(tiling(term_.down, layout.rows)),
        across(tiling(term_.across, layout.columns)),
        room(whole(
            layout.job.share.patches * down.count(layout.rows.longest()) * across.count(layout.columns.longest()), 2)),
        stride(unaliased(room * slab)),
        inputs(scratch.take<float>(kPositions * stride)),
        zeros_(scratch.take<float>(slab)),
        folded_(scratch.take<float>(
            fold_ > 1 ? down.read(layout.rows.longest()) * across.read(layout.columns.longest()) * depth + kLanes
                      : 0)) {}

  // Fills `inputs` with `length` channels of each tile, and returns the number of tiles.
  FASTSEG_APART int transform(const Patch* patches, int count, int channel, int length) const {
    std::memset(zeros_, 0, sizeof(float) * slab);
    int tiles = 0;
    for (const Patch* patch = patches; patch < patches + count; ++patch) {
      const auto [n, rows, columns] = *patch;
      const int top = rows.first * term_.down.stride - term_.down.padding;
      const int left = columns.first * term_.across.stride - term_.across.padding;
      const int width = fold_ > 1 ? across.read(columns.count) : 0;
      if (fold_ > 1) fold(n, top, left, down.read(rows.count), width);
      for (int row = 0; row < rows.count; row = down.next(row)) {
        for (int column = 0; column < columns.count; column = across.next(column)) {
          float* to = inputs + tiles++ * slab;
          if (fold_ == 1)
            transform_at(n, top + row * rows.step, left + column * columns.step, channel, length, to);
          else
            transform_inside(folded_ + (row * width + column) * depth, down.spacing * width * depth,
                             across.spacing * depth, length, to);
        }
      }
    }
    return tiles;
  }

  // Asks for every kSide-th row of what a patch reads, from `part` on, less the columns that its neighbour reads.
  FASTSEG_PIXEL void fetch_rows(const Patch& patch, int part) const {
    const Image& in = term_.in;
    const int shared = kSide - down.side, step = term_.across.dilation;
    const int left = most(patch.columns.first - term_.across.padding + shared * step, 0);
    for (int row = part; row < patch.rows.count + shared; row += kSide) {
      const int y = patch.rows.first - term_.down.padding + row * term_.down.dilation;
      if (in.has(y, left))
        fetch_pixels(in.at<float>(patch.n, y, left), int64_t{step} * in.pitch, 0, patch.columns.count, depth);
    }
  }

 private:
  Tiling tiling(const Slide& slide, const Cuts& cuts) const {
    return {kSide + 1 - parts(slide.taps, fold_), slide.dilation * fold_ / slide.stride / cuts.step};
  }

  FASTSEG_PIXEL void transform_at(int n, int top, int left, int channel, int length, float* to) const {
    const Image& in = term_.in;
    const int rows = term_.down.dilation, columns = term_.across.dilation;
    if (in.has(top, left) && in.has(top + (kSide - 1) * rows, left + (kSide - 1) * columns)) {
      const int64_t pitch = in.pitch;
      return transform_inside(in.at<float>(n, top, left) + channel, rows * pitch * in.width, columns * pitch, length,
                              to);
    }
    const float* pixels[kSide][kSide];
    for (int i = 0, y = top; i < kSide; ++i, y += rows)
      for (int j = 0, x = left; j < kSide; ++j, x += columns)
        pixels[i][j] = in.has(y, x) ? in.at<float>(n, y, x) + channel : zeros_;
    transform_tile([&](int i, int j) FASTSEG_INLINE { return pixels[i][j]; }, length, to, stride);
  }

  FASTSEG_APART void transform_inside(const float* from, int64_t rows, int64_t columns, int length, float* to) const {
    transform_tile([=](int y, int x) FASTSEG_INLINE { return from + y * rows + x * columns; }, length, to, stride);
  }

  // Each copy is whole vectors, and the next one overwrites what it wrote too much.
  FASTSEG_APART void fold(int n, int top, int left, int height, int width) const {
    const Image in = term_.in;
    const int channels = term_.depth, fold = fold_, step = term_.down.stride, run = fold * channels;
    const int64_t line = int64_t{in.width} * in.pitch;
    const bool one_vector = fold == 2 && in.pitch == channels && run <= kLanes;
    float* to = folded_;
    for (int y = top; y < top + height * step; y += step) {
      for (int x = left; x < left + width * step; x += step) {
        if (one_vector && in.has(y, x) && in.has(y + 1, x + 1)) {
          const float* from = in.at<float>(n, y, x);
          const int count = least((left + width * step - 1 - x), in.width - 2 - x) / step + 1;
          for (int i = 0; i < count; ++i, from += step * channels, to += 2 * run)
            put(to, get(from)), put(to + run, get(from + line));
          x += (count - 1) * step;
          continue;
        }
        for (int i = 0; i < fold; ++i) {
          for (int j = 0; j < fold; ++j, to += channels) {
            const float* from = in.has(y + i, x + j) ? in.at<float>(n, y + i, x + j) : zeros_;
            for (int c = 0; c < channels; c += kLanes) put(to + c, get(from + c));
          }
        }
      }
    }
  }

  const Term& term_;
  const int fold_;

 public:
  const int depth, slab;  // a folded pixel's channels, and how many of them are transformed at a time
  const Tiling down, across;
  const int room;        // for so many tiles
  const int64_t stride;  // from one position's matrix to the next
  float* const inputs;   // [position][tile][channel]

 private:
  float *const zeros_, *const folded_;
};

}  // namespace
}  // namespace fastseg::cpu
