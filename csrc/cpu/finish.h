// From a patch of sums to stored pixels: the bias, the epilogue and the pool.
#pragma once

#include "epilogue.h"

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
      sums += place(patch.rows, job_.rows.phases, panel_.group / job_.columns.phases.count, result_.out.height) * pitch * panel_.width;
      sums += place(patch.columns, job_.columns.phases, panel_.group % job_.columns.phases.count, result_.out.width) * panel_.width;
      if (patch.rows.count <= 0 || patch.columns.count <= 0) return;
    }
    with_constant<kVectors>(panel_.width / kLanes, [&](auto vectors) FASTSEG_INLINE {
      Sums<vectors.value> values{patch, sums, pitch};
      for (int v = 0; v < vectors.value; ++v) values.bias[v] = get(bias_ + v * kLanes);
      if (result_.step_count) apply_steps(values);
      pooled_ ? store_pooled(values) : store(values);
    });
  }

  // Asks for the memory that finishing these pixels of a row will touch.
  FASTSEG_PIXEL void fetch_row(int n, int y, int x, int count, int step) const {
    if (phased_ || pooled_) return;
    const float* out = stored(n, y, x);
    for (int i = 0; i < count; ++i) fetch(out + int64_t{i} * step * result_.out.pitch, panel_.width);
    if (!result_.skip.data || result_.skip.data == result_.out.data) return;
    for (int i = 0; i < count; ++i) fetch(result_.skip.at<float>(n, y, x + i * step) + channel_, panel_.width);
  }

  FASTSEG_PIXEL void fetch_rows(const Patch& patch, int first, int every) const {
    for (int row = first; row < patch.rows.count; row += every)
      fetch_row(patch.n, patch.rows.first + row * patch.rows.step, patch.columns.first, patch.columns.count, patch.columns.step);
  }

 private:
  template <int Vectors>
  struct Sums {
    const Patch& patch;
    float* first;
    int pitch;
    Vector bias[Vectors];  // what is still to be added

    FASTSEG_PIXEL float* at(int row, int column) const { return first + (row * pitch + column) * Vectors * kLanes; }
  };

  template <int Vectors, class Work>
  static FASTSEG_PIXEL void each(Work work) {
    FASTSEG_UNROLL
    for (int v = 0; v < Vectors; ++v) work(v, v * kLanes);
  }

  // Moves a span of one phase to its place in the result, and returns how many of its first sums fall outside.
  static int place(Span& span, const Phases& phases, int phase, int size) {
    const int first = span.first * phases.count + phase - phases.padding, outside = first < 0;
    span.first = first + outside * phases.count, span.step = phases.count;
    span.count = least(span.count - outside, parts(size - span.first, phases.count));
    return outside;
  }

  FASTSEG_PIXEL float* stored(int n, int y, int x) const {
    const int64_t pixel = n * result_.image_stride + y * result_.row_stride + int64_t{x} * result_.out.pitch;
    return reinterpret_cast<float*>(result_.out.data) + pixel + channel_;
  }

  template <int Vectors>
  static FASTSEG_PIXEL void put_pixel(float* to, const Vector (&values)[Vectors], int channels, Vector low, Vector high) {
    each<Vectors>([&](int v, int c) FASTSEG_INLINE {
      const Vector value = bounded(values[v], low, high);
      v + 1 < Vectors || channels == Vectors * kLanes ? put(to + c, value) : put_first(to + c, value, channels - c);
    });
  }

  template <int Vectors>
  FASTSEG_PIXEL void store(const Sums<Vectors>& sums) const {
    const auto [n, rows, columns] = sums.patch;
    const Vector low = spread(result_.low), high = spread(result_.high);
    const int64_t out_step = int64_t{columns.step} * result_.out.pitch, skip_step = int64_t{columns.step} * result_.skip.pitch;
    const int channels = panel_.channels;
    for (int row = 0; row < rows.count; ++row) {
      const int y = rows.first + row * rows.step;
      float* out = stored(n, y, columns.first);
      const float* skip = result_.skip.data ? result_.skip.at<float>(n, y, columns.first) + channel_ : nullptr;
      const float* from = sums.at(row, 0);
      for (int i = 0; i < columns.count; ++i, from += Vectors * kLanes) {
        Vector values[Vectors];
        each<Vectors>([&](int v, int c) FASTSEG_INLINE { values[v] = get(from + c) + sums.bias[v]; });
        if (skip) each<Vectors>([&](int v, int c) FASTSEG_INLINE { values[v] += get(skip + i * skip_step + c); });
        put_pixel(out + i * out_step, values, channels, low, high);
      }
    }
  }

  // The bias and the bounds commute with a maximum, after which there are fewer values.
  template <int Vectors>
  FASTSEG_PIXEL void store_pooled(const Sums<Vectors>& sums) const {
    const auto [n, rows, columns] = sums.patch;
    const Slide pool = job_.rows.pool;
    const Vector low = spread(result_.low), high = spread(result_.high);
    for (int y = rows.first_pooled; y < rows.first_pooled + rows.pooled; ++y) {
      const int top = y * pool.stride - pool.padding - rows.first, bottom = least(top + pool.taps, rows.count);
      for (int x = columns.first_pooled; x < columns.first_pooled + columns.pooled; ++x) {
        const int left = x * pool.stride - pool.padding - columns.first, right = least(left + pool.taps, columns.count);
        Vector values[Vectors];
        each<Vectors>([&](int v, int) FASTSEG_INLINE { values[v] = spread(-INFINITY); });
        for (int row = most(top, 0); row < bottom; ++row)
          for (int column = most(left, 0); column < right; ++column)
            each<Vectors>([&](int v, int c) FASTSEG_INLINE { values[v] = larger(values[v], get(sums.at(row, column) + c)); });
        each<Vectors>([&](int v, int) FASTSEG_INLINE { values[v] += sums.bias[v]; });
        put_pixel(stored(n, y, x), values, panel_.channels, low, high);
      }
    }
  }

  template <int Vectors>
  FASTSEG_PIXEL void apply_steps(Sums<Vectors>& sums) const {
    const int count = (sums.patch.rows.count - 1) * sums.pitch + sums.patch.columns.count;
    for (int i = 0; i < count; ++i)
      each<Vectors>([&](int v, int c) FASTSEG_INLINE { put(sums.at(0, i) + c, get(sums.at(0, i) + c) + sums.bias[v]); });
    each<Vectors>([&](int v, int) FASTSEG_INLINE { sums.bias[v] = Vector{}; });
    for (int s = 0; s < result_.step_count; ++s) {
      const Step& step = result_.steps[s];
      if (step.has_operand()) combine(step, sums.patch, sums.first, sums.pitch, channel_, Vectors * kLanes);
      else activate(step.activation(), sums.first, count * Vectors * kLanes);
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
