// From a warpgroup's sums to the output.
//
// Results gather in FP16 in the staging, laid out as TMA wants them, and leave from there. A skip and a
// common activation are applied in the registers. Other steps, and split sums, go through FP32 sums in
// shared memory, where a thread can take whole vectors of 8 channels in a loop that is not unrolled.
#pragma once

#include "pipeline.h"

namespace fastseg::hopper {

using Floats = Pack<float, 8>;

FASTSEG_DEVICE Floats widen(const Words& words) {
  Floats values;
  FASTSEG_UNROLL
  for (int i = 0; i < 4; ++i) {
    const float2 pair = widen(words.lane[i]);
    values.lane[2 * i] = pair.x, values.lane[2 * i + 1] = pair.y;
  }
  return values;
}

FASTSEG_DEVICE void add(Floats& sum, const Floats& more) {
  FASTSEG_UNROLL
  for (int i = 0; i < 8; ++i) sum.lane[i] += more.lane[i];
}

FASTSEG_DEVICE Floats read_operand(const Step& step, int n, int y, int x, int channel) {
  const Image& in = step.operand;
  if (!step.one_channel)
    return in.type == Type::float16 ? widen(load<4>(reinterpret_cast<uint32_t*>(in.at<Half>(n, y, x) + channel)))
                                    : load<8>(in.at<float>(n, y, x) + channel);
  const float v = in.type == Type::float16 ? float(*in.at<Half>(n, y, x)) : *in.at<float>(n, y, x);
  return {{v, v, v, v, v, v, v, v}};
}

template <int Blocks, int Channels>
class Epilogue {
 public:
  using Sums = float[Blocks][Channels / 2];

  FASTSEG_DEVICE Epilogue(const Params& params, const Work& work, int group, uint32_t skip_barrier)
      : params(params),
        work(work),
        f(work.p.finish),
        group(group),
        thread(threadIdx.x % kGroupThreads),
        skip(f.skip && work.rank == 0),
        skip_barrier(skip_barrier) {}

  // Starts the sums at the bias, and fetches the skip while the tensor cores work. In a cluster, both are
  // the first block's business.
  FASTSEG_DEVICE void begin(Sums& sums, const Part& part) const {
    const float* bias = reinterpret_cast<const float*>(f.bias) + part.channel + thread % 4 * 2;
    FASTSEG_UNROLL
    for (int c = 0; c < Channels; c += 8) {
      const Pack<float, 2> pair = work.rank ? Pack<float, 2>{} : load<2>(bias + c);
      FASTSEG_UNROLL
      for (int i = 0; i < 4 * Blocks; ++i) sums[i / 4][c / 2 + i % 4] = pair.lane[i % 2];
    }
    if (thread == 0 && skip && !work.p.settled) fetch_skip(part);
  }

  FASTSEG_DEVICE void finish(Sums& sums, const Part& part) {
    if (thread == 0 && skip && work.p.settled) fetch_skip(part);  // its wait would have held up the sum
    wait_for_previous_kernel();
    if (thread == 0) wait_until_stores_have_read();
    sync_group(group);
    if (skip) add_skip(sums);

    // The vectors of channels that this block finishes. In a cluster, each block has its own.
    const int vectors = (least(Channels, f.out.channels - part.channel) + 7) / 8;
    const int first = work.begin(vectors), count = work.end(vectors) - first;
    const bool split = work.p.tile.splits > 1;
    if (f.in_registers) {
      stage(sums);
    } else {
      spill(sums);
      split ? arrive_in_cluster(), wait_for_cluster() : sync_group(group);
      apply_steps(part, first, count);
      if (split) arrive_in_cluster_with_no_writes();
    }
    show_writes_to_tma();
    sync_group(group);

    if (f.by_tma && thread == 0) {
      for (int line = 0; line < kLines; ++line)
        store_box(line_address(line), params.out, part.channel + line * kLineChannels, part.column, part.row,
                  part.image);
      commit_stores();
    }
    if (!f.by_tma) write_pooled(part, first, count);
    if (f.cells.data) write_cells(part, first, count);
    if (skip && (!f.by_tma || f.cells.data)) sync_group(group);  // the next skip lands on what these read
    if (split) wait_for_cluster();  // shared memory must outlive the other blocks' reads
  }

  FASTSEG_DEVICE void end() const {
    constexpr uint32_t kInfinity = 0x7c00;
    if (f.overflow && ((largest & 0xffff) >= kInfinity || largest >> 16 >= kInfinity))
      *reinterpret_cast<int*>(f.overflow) = 1;
    if (thread == 0) wait_until_stores_have_read();
  }

 private:
  static constexpr int kPixels = Blocks * 64, kLines = (Channels + kLineChannels - 1) / kLineChannels;
  static constexpr int kSumPitch = Channels + 8;  // so that rows start in different banks
  static constexpr uint32_t kZeros = 0, kLowest = 0xfc00fc00;

  const Params& params;
  const Work& work;
  const Finish& f;
  const int group, thread;
  const bool skip;
  const uint32_t skip_barrier;
  int skip_phase = 0;
  uint32_t largest = 0;  // magnitudes

  FASTSEG_DEVICE float* spilled(int pixel, int c) const {
    return reinterpret_cast<float*>(shared_memory() + work.p.shared.sums) + (group * kPixels + pixel) * kSumPitch + c;
  }
  FASTSEG_DEVICE Words& staged(unsigned pixel, unsigned c) const {
    const unsigned line = (group * kLines + c / kLineChannels) * kPixels + pixel;
    const unsigned byte = (c % kLineChannels * 2) ^ (pixel % 8 * 16);
    return *reinterpret_cast<Words*>(shared_memory() + work.p.shared.staging + line * kLineBytes + byte);
  }
  FASTSEG_DEVICE uint32_t line_address(int line) const {
    return shared_address(&staged(0, line * kLineChannels));
  }
  FASTSEG_DEVICE Words narrowed(const float* eight, uint32_t floor) {
    Words words;
    FASTSEG_UNROLL
    for (int i = 0; i < 4; ++i) {
      words.lane[i] = larger(narrow(eight[2 * i], eight[2 * i + 1]), floor);
      largest = larger(largest, magnitudes(words.lane[i]));
    }
    return words;
  }

  FASTSEG_DEVICE void fetch_skip(const Part& part) const {
    wait_for_previous_kernel();
    wait_until_stores_have_read();
    arrive_expecting(skip_barrier, kLines * kPixels * kLineBytes);
    for (int line = 0; line < kLines; ++line)
      load_box(line_address(line), params.skip, skip_barrier, part.channel + line * kLineChannels, part.column,
               part.row, part.image);
  }

  // Of every 8 channels, a thread has two sums for a pixel, then two for the pixel below. So a warp has 16
  // pixels of a block, and moves 16 channels of them at once.
  template <class Move>
  FASTSEG_DEVICE void each_fragment(Sums& sums, Move move) const {
    const uint32_t corner = shared_address(&staged(thread / 32 * 16 + thread % 16, thread % 32 / 16 * 8));
    FASTSEG_UNROLL
    for (int c = 0; c < Channels; c += 16) {
      FASTSEG_UNROLL
      for (int i = 0; i < Blocks; ++i)
        move(sums[i] + c / 2, (corner ^ c % kLineChannels * 2) + (c / kLineChannels * kPixels + i * 64) * kLineBytes);
    }
  }

  template <class Function>
  static FASTSEG_DEVICE void each_sum(Sums& sums, Function function) {
    FASTSEG_UNROLL
    for (int i = 0; i < Blocks; ++i) {
      FASTSEG_UNROLL
      for (int j = 0; j < Channels / 2; ++j) sums[i][j] = function(sums[i][j]);
    }
  }

  FASTSEG_DEVICE void add_skip(Sums& sums) {
    if (f.relu_first) each_sum(sums, [](float v) { return v < 0 ? 0 : v; });
    wait(skip_barrier, skip_phase), skip_phase ^= 1;
    each_fragment(sums, [&](float* eight, uint32_t address) {
      const Floats values = widen(load_fragment(address));
      FASTSEG_UNROLL
      for (int i = 0; i < 8; ++i) eight[i] += values.lane[i];
    });
  }

  FASTSEG_DEVICE void stage(Sums& sums) {
    const Step& step = f.steps.at[0];
    const auto is = [&](Operation operation) { return f.steps.count && step.operation == operation; };
    if (is(Operation::clamp)) each_sum(sums, [&](float v) { return clamped(v, step.first, step.second); });
    if (is(Operation::hardswish)) each_sum(sums, [](float v) { return v * saturated(v * (1 / 6.0f) + 0.5f); });
    if (is(Operation::silu)) each_sum(sums, [](float v) { return v * reciprocal(1 + exponential(-v)); });
    const uint32_t floor = is(Operation::relu) ? kZeros : kLowest;
    each_fragment(sums, [&](float* eight, uint32_t address) { store_fragment(address, narrowed(eight, floor)); });
  }

  FASTSEG_DEVICE void spill(const Sums& sums) const {
    float* corner = spilled(thread / 32 * 16 + thread % 32 / 4, thread % 4 * 2);
    FASTSEG_UNROLL
    for (int i = 0; i < Blocks; ++i) {
      FASTSEG_UNROLL
      for (int j = 0; j < Channels / 2; j += 2)
        *reinterpret_cast<Pack<float, 2>*>(corner + (i * 64 + j % 4 * 4) * kSumPitch + j / 4 * 8) = {
            {sums[i][j], sums[i][j + 1]}};
    }
  }

  // In the output, of pixels that lie this far apart in a tile.
  FASTSEG_DEVICE int apart(int pixels) const { return pixels << work.p.tile.doubled; }
  FASTSEG_DEVICE bool exists(int y, int x) const {
    return unsigned(y) < unsigned(f.height) && unsigned(x) < unsigned(f.width);
  }

  // A cluster's sums are added in the order of its ranks, so that results repeat exactly.
  FASTSEG_DEVICE void apply_steps(const Part& part, int first, unsigned count) {
    FASTSEG_ROLLED
    for (unsigned i = thread; i < kPixels * count; i += kGroupThreads) {
      const int pixel = i / count, c = 8 * (first + i % count);
      const int y = part.row + apart(pixel / 8), x = part.column + apart(pixel % 8);
      if (!exists(y, x)) continue;
      Floats value{};
      if (work.p.tile.splits == 1) {
        value = load<8>(spilled(pixel, c));
      } else {
        FASTSEG_ROLLED
        for (int rank = 0; rank < work.p.tile.splits; rank += 2) {
          const Floats one = load<8>(in_block_of_rank(spilled(pixel, c), rank));
          const Floats other = load<8>(in_block_of_rank(spilled(pixel, c), rank + 1));
          add(value, one), add(value, other);
        }
      }
      apply(f.steps, value, [&](const Step& step) {
        return sample<8>(step, part.image, y, x,
                         [&](int n, int row, int column) { return read_operand(step, n, row, column, part.channel + c); });
      });
      staged(pixel, c) = narrowed(value.lane, kLowest);
    }
  }

  FASTSEG_DEVICE void write_pooled(const Part& part, int first, unsigned count) const {
    const Pool& pool = f.pool;
    FASTSEG_ROLLED
    for (unsigned i = thread; i < pool.rows * pool.columns * count; i += kGroupThreads) {
      const unsigned cell = i / count;
      const int c = 8 * (first + i % count), down = cell / pool.columns, across = cell % pool.columns;
      const int y = part.out_row + apart(down), x = part.out_column + apart(across);
      if (!f.out.has(y, x)) continue;
      // The window, less what lies past an edge.
      const int top = most(down * pool.stride, -part.row), left = most(across * pool.stride, -part.column);
      const int bottom = least(down * pool.stride + pool.window, f.height - part.row);
      const int right = least(across * pool.stride + pool.window, f.width - part.column);
      Words best{{kLowest, kLowest, kLowest, kLowest}};
      FASTSEG_ROLLED
      for (int r = top; r < bottom; ++r) {
        FASTSEG_ROLLED
        for (int s = left; s < right; s += 4) {  // four loads in flight
          FASTSEG_UNROLL
          for (int k = 0; k < 4; ++k) {
            if (s + k >= right) break;
            const Words words = staged(r * 8 + s + k, c);
            FASTSEG_UNROLL
            for (int j = 0; j < 4; ++j) best.lane[j] = larger(best.lane[j], words.lane[j]);
          }
        }
      }
      const int64_t pixel = int64_t{part.image} * f.image_stride + y * f.row_stride + x;
      Half* to = reinterpret_cast<Half*>(f.out.data) + pixel * f.out.pitch + part.channel + c;
      if (f.out.channels > 4) *reinterpret_cast<Words*>(to) = best;
      else *reinterpret_cast<Pack<uint32_t, 2>*>(to) = {{best.lane[0], best.lane[1]}};
    }
  }

  // A thread adds up one column of a block, and eight neighbouring threads add up their columns.
  FASTSEG_DEVICE void write_cells(const Part& part, int first, unsigned count) const {
    const unsigned columns = Blocks * count * 8;
    FASTSEG_ROLLED
    for (unsigned round = 0; round < columns; round += kGroupThreads) {
      const unsigned i = round + thread;
      const int column = i % 8, c = 8 * (first + i / 8 % count), block = i / 8 / count;
      const int y = part.row + 8 * block, x = part.column + column;
      Floats sum{};
      FASTSEG_UNROLL
      for (int r = 0; r < 8; ++r)
        if (i < columns && exists(y + r, x)) add(sum, widen(staged(block * 64 + r * 8 + column, c)));
      FASTSEG_UNROLL
      for (int j = 0; j < 8; ++j) {
        FASTSEG_UNROLL
        for (int mask = 1; mask < 8; mask *= 2) sum.lane[j] += from_lane_xor(sum.lane[j], mask);
        sum.lane[j] *= f.cell_scale;
      }
      if (i < columns && column == 0 && exists(y, x))
        *reinterpret_cast<Floats*>(f.cells.at<float>(part.image, y / 8, x / 8) + part.channel + c) = sum;
    }
  }
};

}  // namespace fastseg::hopper
