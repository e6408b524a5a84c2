// From a warpgroup's sums to the output.
//
// Results gather in the staging, in FP16 or INT8, and leave from there. A skip and a common activation are
// applied in the registers. Other steps, and split sums, go through FP32 sums in shared memory, where a
// thread can take whole vectors of 8 channels in a loop that is not unrolled.
#pragma once

#include "stores.h"

namespace fastseg::hopper {

template <int Blocks, int Channels>
class Epilogue {
 public:
  using Sums = float[Blocks][Channels / 2];
  using IntegerSums = int[Blocks][Channels / 2];

  FASTSEG_DEVICE Epilogue(const Params& params, const Work& work, int group, uint32_t skip_barrier)
      : params(params),
        work(work),
        f(work.p.finish),
        group(group),
        thread(threadIdx.x % kGroupThreads),
        skip(f.skip && work.rank == 0),
        skip_barrier(skip_barrier),
        staging{work.p.shared, group, thread} {}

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

  // Integer sums start at zero. Each thread fetches the factors of two channels, which arrive meanwhile.
  FASTSEG_DEVICE void begin(IntegerSums& sums, const Part& part) {
    if (2 * thread < Channels) fetched = load<4>(reinterpret_cast<const float*>(f.bias) + 2 * part.channel + 4 * thread);
    FASTSEG_UNROLL
    for (int i = 0; i < Blocks * Channels / 2; ++i) sums[i % Blocks][i / Blocks] = 0;
    if (thread == 0 && skip && !work.p.settled) fetch_skip(part);
  }

  FASTSEG_DEVICE void finish(Sums& sums, const Part& part) { wait_for_staging(part), write(sums, part); }

  FASTSEG_DEVICE void finish(const IntegerSums& integers, const Part& part) {
    Factors* factors = reinterpret_cast<Factors*>(shared_memory() + work.p.shared.factors) + group * Channels / 2;
    if (work.rank) fetched.lane[1] = fetched.lane[3] = 0;
    if (2 * thread < Channels) factors[thread] = fetched;
    wait_for_staging(part);
    Sums sums;
    FASTSEG_UNROLL
    for (int c = 0; c < Channels; c += 8) {
      const Factors pair = factors[c / 2 + thread % 4];
      FASTSEG_UNROLL
      for (int i = 0; i < 4 * Blocks; ++i)
        sums[i / 4][c / 2 + i % 4] = integers[i / 4][c / 2 + i % 4] * pair[i % 2 * 2] + pair[i % 2 * 2 + 1];
    }
    write(sums, part);
  }

  FASTSEG_DEVICE void end() const {
    constexpr uint32_t kInfinity = 0x7c00;
    if (f.overflow && ((largest & 0xffff) >= kInfinity || largest >> 16 >= kInfinity))
      *reinterpret_cast<int*>(f.overflow) = 1;
    if (thread == 0) wait_until_stores_have_read();
  }

 private:
  using Factors = Pack<float, 4>;  // the scale and bias of one channel, then of the next
  static constexpr int kPixels = Blocks * 64;
  static constexpr int kSumPitch = Channels + 8;  // so that rows start in different banks

  const Params& params;
  const Work& work;
  const Finish& f;
  const int group, thread;
  const bool skip;
  const uint32_t skip_barrier;
  const Staging<Blocks, Channels> staging;
  Factors fetched{};
  int skip_phase = 0;
  uint32_t largest = 0;  // magnitudes

  FASTSEG_DEVICE bool int8_result() const { return f.out.type == Type::int8; }
  FASTSEG_DEVICE bool int8_skip() const { return f.skip_scale != 0; }

  FASTSEG_DEVICE void wait_for_staging(const Part& part) const {
    if (thread == 0 && skip && work.p.settled) fetch_skip(part);  // its wait would have held up the sum
    wait_for_previous_kernel();
    if (thread == 0) wait_until_stores_have_read();
    sync_group(group);
  }

  FASTSEG_DEVICE void write(Sums& sums, const Part& part) {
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
      staging.each_box(int8_result(), [&](uint32_t from, int c) {
        store_box(from, params.out, part.channel + c, part.column, part.row, part.image);
      });
      commit_stores();
    }
    const Stores<Blocks, Channels> stores{work.p, staging, part, first, unsigned(count)};
    if (!f.by_tma) int8_result() ? stores.template pooled<Levels>() : stores.template pooled<Words>();
    if (f.cells.data) int8_result() ? stores.template cells<Levels>() : stores.template cells<Words>();
    if (skip && (!f.by_tma || f.cells.data)) sync_group(group);  // the next skip lands on what these read
    if (split) wait_for_cluster();  // shared memory must outlive the other blocks' reads
  }

  FASTSEG_DEVICE float* spilled(int pixel, int c) const {
    return reinterpret_cast<float*>(shared_memory() + work.p.shared.sums) + (group * kPixels + pixel) * kSumPitch + c;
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
    arrive_expecting(skip_barrier, staging.boxes(int8_skip()) * staging.kBoxBytes);
    staging.each_box(int8_skip(), [&](uint32_t to, int c) {
      load_box(to, params.skip, skip_barrier, part.channel + c, part.column, part.row, part.image);
    });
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
    if (int8_skip()) {
      staging.each_pair(sums, [&](float* two, uint16_t levels) {
        const float2 pair = from_levels(levels);
        two[0] += pair.x * f.skip_scale, two[1] += pair.y * f.skip_scale;
      });
    } else {
      staging.each_fragment(sums, [&](float* eight, uint32_t address) {
        const Floats values = widen(load_fragment(address));
        FASTSEG_UNROLL
        for (int i = 0; i < 8; ++i) eight[i] += values.lane[i];
      });
    }
    if (int8_skip() != int8_result()) sync_warp();  // the result lands on what other lanes read
  }

  FASTSEG_DEVICE void stage(Sums& sums) {
    const Step& step = f.steps.at[0];
    const auto is = [&](Operation operation) { return f.steps.count && step.operation == operation; };
    if (is(Operation::clamp)) each_sum(sums, [&](float v) { return clamped(v, step.first, step.second); });
    if (is(Operation::hardswish)) each_sum(sums, [](float v) { return v * saturated(v * (1 / 6.0f) + 0.5f); });
    if (is(Operation::silu)) each_sum(sums, [](float v) { return v * reciprocal(1 + exponential(-v)); });
    if (int8_result()) {
      const float lowest = is(Operation::relu) ? 0 : -kTopLevel;
      staging.each_pair(sums, [&](float* two, uint16_t& to) { to = to_levels(two[0], two[1], f.per_scale, lowest); });
    } else {
      const uint32_t floor = is(Operation::relu) ? kZeros : kLowest;
      staging.each_fragment(sums, [&](float* eight, uint32_t to) { store_fragment(to, narrowed(eight, floor)); });
    }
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

  // A cluster's sums are added in the order of its ranks, so that results repeat exactly.
  FASTSEG_DEVICE void apply_steps(const Part& part, int first, unsigned count) {
    FASTSEG_ROLLED
    for (unsigned i = thread; i < kPixels * count; i += kGroupThreads) {
      const int pixel = i / count, c = 8 * (first + i % count);
      const int y = part.row + work.p.tile.apart(pixel / 8), x = part.column + work.p.tile.apart(pixel % 8);
      if (!f.has(y, x)) continue;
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
        return sample<8>(step, part.image, y, x, [&](int n, int row, int column) {
          return read_operand(step, f.operand_scales[&step - f.steps.at], n, row, column, part.channel + c);
        });
      });
      if (int8_result()) staging.template at<Levels>(pixel, c) = to_levels(value, f.per_scale);
      else staging.template at<Words>(pixel, c) = narrowed(value.lane, kLowest);
    }
  }
};

}  // namespace fastseg::hopper
