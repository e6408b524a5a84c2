// From a patch of sums to stored pixels: the bias, the epilogue and the pool.
#pragma once

#include "epilogue.h"
#include "products.h"

namespace fastseg::cpu {
namespace {

class Finish {
 public:
  Finish(const Convolution& job, const Panel& panel)
      : job_(job),
        result_(job.result),
        panel_(panel),
        phased_(job.rows.phases.count * job.columns.phases.count > 1),
        pooled_(pools(job.rows)),
        channel_(phased_ ? panel.first : panel.group * job.filters.channels + panel.first),
        bias_(reinterpret_cast<const float*>(job.filters.bias) + channel_) {}

  // `sums` holds the patch in rows of `pitch` pixels, and is overwritten.
  FASTSEG_APART void operator()(Patch patch, float* sums, int pitch) const {
    if (phased_) {
      sums += place(patch.rows, job_.rows.phases, panel_.group / job_.columns.phases.count, result_.out.height) *
              pitch * panel_.width;
      sums += place(patch.columns, job_.columns.phases, panel_.group % job_.columns.phases.count, result_.out.width) *
              panel_.width;
      if (patch.rows.count <= 0 || patch.columns.count <= 0) return;
    }
    with_constant<kVectors>(panel_.width / kLanes, [&](auto vectors) FASTSEG_INLINE {
      if (result_.step_count) apply_steps<vectors.value>(patch, sums, pitch);
      const float* bias = result_.step_count ? kZeros : bias_;
      pooled_ ? store_pooled<vectors.value>(patch, sums, pitch, bias) : store<vectors.value>(patch, sums, pitch, bias);
    });
  }

  // Whether one `Ending` can finish any pixels that follow one another.
  bool is_usual() const {
    const int64_t row = int64_t{result_.out.width} * result_.out.pitch;
    const bool even = result_.row_stride == row && result_.image_stride == row * result_.out.height;
    return even && !phased_ && !pooled_ && !result_.step_count;
  }

  // For the pixels from (y, x) on, `step` apart.
  FASTSEG_PIXEL Ending ending(int n, int y, int x, int64_t step) const {
    const int64_t pixel = n * result_.image_stride + y * result_.row_stride + int64_t{x} * result_.out.pitch;
    const float* skip = result_.skip.data ? result_.skip.at<float>(n, y, x) + channel_ : nullptr;
    return {reinterpret_cast<float*>(result_.out.data) + pixel + channel_,
            bias_,
            skip,
            step * result_.out.pitch,
            step * result_.skip.pitch,
            result_.low,
            result_.high,
            panel_.channels};
  }

  // Asks for the memory that finishing some pixels will touch.
  FASTSEG_PIXEL void fetch(const Ending& ending, int first, int count) const {
    if (phased_ || pooled_) return;
    fetch_pixels(ending.out, ending.out_step, first, count, panel_.width);
    if (ending.skip && ending.skip != ending.out)
      fetch_pixels(ending.skip, ending.skip_step, first, count, panel_.width);
  }

  FASTSEG_PIXEL void fetch_rows(const Patch& patch, int first, int every) const {
    const auto [n, rows, columns] = patch;
    for (int row = first; row < rows.count && !pooled_; row += every)
      fetch(ending(n, rows.first + row * rows.step, columns.first, columns.step), 0, columns.count);
  }

 private:
  static constexpr float kZeros[kPanel] = {};

  // Moves a span of one phase to its place in the result, and returns how many of its first sums fall outside.
  static int place(Span& span, const Phases& phases, int phase, int size) {
    const int first = span.first * phases.count + phase - phases.padding, outside = first < 0;
    span.first = first + outside * phases.count, span.step = phases.count;
    span.count = least(span.count - outside, parts(size - span.first, phases.count));
    return outside;
  }

  template <int Vectors>
  FASTSEG_PIXEL void store(const Patch& patch, const float* sums, int pitch, const float* bias) const {
    const auto [n, rows, columns] = patch;
    for (int row = 0; row < rows.count; ++row) {
      Ending end = ending(n, rows.first + row * rows.step, columns.first, columns.step);
      end.bias = bias;
      for (int i = 0; i < columns.count; ++i) {
        Vector values[Vectors];
        each<Vectors>([&](int v, int c)
                          FASTSEG_INLINE { values[v] = get(sums + (row * pitch + i) * Vectors * kLanes + c); });
        end.store(i, values);
      }
    }
  }

  // The bias and the bounds commute with a maximum, after which there are fewer values.
  template <int Vectors>
  FASTSEG_PIXEL void store_pooled(const Patch& patch, const float* sums, int pitch, const float* bias) const {
    const auto [n, rows, columns] = patch;
    const Slide pool = job_.rows.pool;
    for (int y = rows.first_pooled; y < rows.first_pooled + rows.pooled; ++y) {
      const int top = y * pool.stride - pool.padding - rows.first, bottom = least(top + pool.taps, rows.count);
      Ending end = ending(n, y, columns.first_pooled, 1);
      end.bias = bias;
      for (int i = 0; i < columns.pooled; ++i) {
        const int left = (columns.first_pooled + i) * pool.stride - pool.padding - columns.first;
        Vector values[Vectors];
        each<Vectors>([&](int v, int) FASTSEG_INLINE { values[v] = spread(-INFINITY); });
        for (int row = most(top, 0); row < bottom; ++row) {
          for (int column = most(left, 0); column < least(left + pool.taps, columns.count); ++column) {
            const float* pixel = sums + (row * pitch + column) * Vectors * kLanes;
            each<Vectors>([&](int v, int c) FASTSEG_INLINE { values[v] = larger(values[v], get(pixel + c)); });
          }
        }
        end.store(i, values);
      }
    }
  }

  template <int Vectors>
  FASTSEG_PIXEL void apply_steps(const Patch& patch, float* sums, int pitch) const {
    const int count = ((patch.rows.count - 1) * pitch + patch.columns.count) * Vectors * kLanes;
    Vector bias[Vectors];
    each<Vectors>([&](int v, int c) FASTSEG_INLINE { bias[v] = get(bias_ + c); });
    for (float* pixel = sums; pixel < sums + count; pixel += Vectors * kLanes)
      each<Vectors>([&](int v, int c) FASTSEG_INLINE { put(pixel + c, get(pixel + c) + bias[v]); });
    for (int s = 0; s < result_.step_count; ++s) {
      const Step& step = result_.steps[s];
      step.has_operand() ? combine<Vectors>(step, patch, sums, pitch, channel_)
                         : activate(step.activation(), sums, count);
    }
  }

  const Convolution& job_;
  const Result& result_;
  const Panel panel_;
  const bool phased_, pooled_;
  const int channel_;  // the panel's first, in the result
  const float* const bias_;
};

}  // namespace
}  // namespace fastseg::cpu
