// What a warpgroup's threads store from the staging themselves: results that TMA cannot, and cell sums.
#pragma once

#include "staging.h"

namespace fastseg::hopper {

template <int Blocks, int Channels>
struct Stores {
  const Problem& p;
  const Staging<Blocks, Channels>& staging;
  const Part& part;
  int first;  // of `count` vectors of channels
  unsigned count;
  const Finish& f = p.finish;

  // Rounding keeps the order of values, so it may precede the pool.
  template <class Vector>
  FASTSEG_DEVICE void pooled() const {
    const Pool& pool = f.pool;
    FASTSEG_ROLLED
    for (unsigned i = staging.thread; i < pool.rows * pool.columns * count; i += kGroupThreads) {
      const unsigned cell = i / count;
      const int c = 8 * (first + i % count), down = cell / pool.columns, across = cell % pool.columns;
      const int y = part.out_row + p.tile.apart(down), x = part.out_column + p.tile.apart(across);
      if (!f.out.has(y, x)) continue;
      // The window, less what lies past an edge.
      const int top = most(down * pool.stride, -part.row), left = most(across * pool.stride, -part.column);
      const int bottom = least(down * pool.stride + pool.window, f.height - part.row);
      const int right = least(across * pool.stride + pool.window, f.width - part.column);
      Vector best;
      set_lowest(best);
      FASTSEG_ROLLED
      for (int r = top; r < bottom; ++r) {
        FASTSEG_ROLLED
        for (int s = left; s < right; s += 4) {  // four loads in flight
          FASTSEG_UNROLL
          for (int k = 0; k < 4; ++k) {
            if (s + k >= right) break;
            keep_larger(best, staging.template at<Vector>(r * 8 + s + k, c));
          }
        }
      }
      const int64_t pixel = int64_t{part.image} * f.image_stride + y * f.row_stride + x;
      const uintptr_t to = f.out.data + (pixel * f.out.pitch + part.channel + c) * (sizeof(Vector) / 8);
      if (f.out.channels > 4) *reinterpret_cast<Vector*>(to) = best;
      else *reinterpret_cast<Pack<uint32_t, 2>*>(to) = {{best.lane[0], best.lane[1]}};
    }
  }

  // A thread adds up one column of a block, and eight neighbouring threads add up their columns.
  template <class Vector>
  FASTSEG_DEVICE void cells() const {
    const unsigned columns = Blocks * count * 8;
    FASTSEG_ROLLED
    for (unsigned round = 0; round < columns; round += kGroupThreads) {
      const unsigned i = round + staging.thread;
      const int column = i % 8, c = 8 * (first + i / 8 % count), block = i / 8 / count;
      const int y = part.row + 8 * block, x = part.column + column;
      Floats sum{};
      FASTSEG_UNROLL
      for (int r = 0; r < 8; ++r)
        if (i < columns && f.has(y + r, x)) add(sum, widen(staging.template at<Vector>(block * 64 + r * 8 + column, c)));
      FASTSEG_UNROLL
      for (int j = 0; j < 8; ++j) {
        FASTSEG_UNROLL
        for (int mask = 1; mask < 8; mask *= 2) sum.lane[j] += from_lane_xor(sum.lane[j], mask);
        sum.lane[j] *= f.cell_scale;
      }
      if (i < columns && column == 0 && f.has(y, x))
        *reinterpret_cast<Floats*>(f.cells.at<float>(part.image, y / 8, x / 8) + part.channel + c) = sum;
    }
  }
};

}  // namespace fastseg::hopper
