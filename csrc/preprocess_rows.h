// Preprocessing on a CPU, a row at a time: the frame's rows are blended as whole vectors, and then its columns.
#pragma once

#include "preprocess_pixel.h"
#include "strip.h"

namespace fastseg {

template <class T>
struct PreprocessRows {
  static constexpr int kMostPixels = 1024;  // of the frame at a time

  PreprocessJob job;
  Output out;

  // How many of the result's pixels that many of the frame's are enough for.
  int reach() const {
    const int width = job.yuv.height ? job.yuv.width : job.frame.width;
    return (kMostPixels - job.columns.count - 2) / ((width + job.columns.size - 1) / job.columns.size);
  }
  bool fits() const {
    const Yuv& yuv = job.yuv;
    const bool plain = !yuv.height || (yuv.halvings_x == 1 && !yuv.transposed && !yuv.flip_y && !yuv.flip_x);
    return plain && job.out.channels <= 4 && reach() > 0;
  }

  void blend_rows(int n, int y, int left, int width, float* line) const {
    const int count = width * job.frame.channels;
    std::memset(line, 0, count * sizeof(float));
    const auto add = [=](auto... terms) {
      FASTSEG_LANES
      for (int i = 0; i < count; ++i) line[i] = Sum{}(line[i], terms[i]...);
    };
    in_fours(0, job.rows.used(y), 1, [&](auto... r) {
      add(weighted(job.rows.weight(y, r), job.frame.at<T>(n, job.rows.first(y) + r, left))...);
    });
  }

  // `left` is even.
  void blend_decoded_rows(int n, int y, int left, int width, float* line) const {
    const Yuv yuv = job.yuv;
    const T* samples = job.frame.at<T>(n, 0, 0);
    alignas(64) float red[kMostPixels], green[kMostPixels], blue[kMostPixels];
    alignas(64) T us[kMostPixels + 2], vs[kMostPixels + 2];
    for (float* plane : {red, green, blue}) std::memset(plane, 0, width * sizeof(float));
    const int cells = least((width + 1) / 2, yuv.chroma_width - left / 2);
    for (int r = 0; r < job.rows.used(y); ++r) {
      const int row = job.rows.first(y) + r;
      const T *luma = samples + row * yuv.width + left, *chroma = yuv.chroma(samples, row, left);
      const auto repeat = [&](auto step, int to_v) {
        FASTSEG_LANES
        for (int i = 0; i < cells; ++i)
          us[2 * i] = us[2 * i + 1] = chroma[step * i], vs[2 * i] = vs[2 * i + 1] = chroma[step * i + to_v];
      };
      yuv.interleaved ? repeat(Fixed<2>{}, 1) : repeat(Fixed<1>{}, yuv.to_v());
      for (int x = 2 * cells; x < width; ++x) {  // an odd picture whose chroma is rounded down
        const T* last = yuv.chroma(samples, row, left + x);
        us[x] = last[0], vs[x] = last[yuv.to_v()];
      }
      const float weight = job.rows.weight(y, r);
      const auto level = [=](int sum) { return weight * least(most(sum, 0) >> yuv.shift, 255); };
      FASTSEG_LANES
      for (int x = 0; x < width; ++x) {
        const int light = yuv.light(luma[x]), u = us[x] - yuv.grey, v = vs[x] - yuv.grey;
        red[x] += level(light + yuv.red_v * v), blue[x] += level(light + yuv.blue_u * u);
        green[x] += level(light + yuv.green_u * u + yuv.green_v * v);
      }
    }
    FASTSEG_LANES
    for (int x = 0; x < width; ++x) line[3 * x] = red[x], line[3 * x + 1] = green[x], line[3 * x + 2] = blue[x];
  }

  // Writes four channels of each pixel, and the next pixel overwrites those that are spare.
  template <int Count>
  void blend_columns(const float* line, int left, int x, int end, float* to) const {
    const Taps taps = job.columns;
    const int channels = job.out.channels;
    const bool swap = job.swap_red_and_blue;
    Lanes<float, 4> gain, offset, values;
    gain.read(reinterpret_cast<const float*>(job.gain)), offset.read(reinterpret_cast<const float*>(job.offset));
    for (; x < end; ++x, to += channels) {
      const float* from = line + (taps.first(x) - left) * channels;
      Lanes<float, 4> sum;
      if (Count == 1) sum.read(from);
      for (int s = 0; Count != 1 && s < (Count ? Count : taps.count); ++s)
        values.read(from + s * channels), sum.add(taps.weight(x, s), values);
      if (swap) sum.swap_first_and_third();
      sum.scale(gain, offset), sum.write(to);
    }
  }

  void fill(Strip& strip) const {
    const int end = strip.y < job.rows.size ? least(strip.x + strip.width, job.columns.size) : 0;
    const int step = reach(), count = job.columns.count;
    for (int x = strip.x; x < end; x += step) {
      alignas(64) float line[4 * kMostPixels + 4];
      const int stop = least(x + step, end), left = job.columns.first(x) & ~1;
      const int width = job.columns.first(stop - 1) + count - left;
      if (job.yuv.height) blend_decoded_rows(strip.n, strip.y, left, width, line);
      else blend_rows(strip.n, strip.y, left, width, line);
      float* to = strip.values + (x - strip.x) * strip.channels;
      if (count == 1) blend_columns<1>(line, left, x, stop, to);
      else count == 2 ? blend_columns<2>(line, left, x, stop, to) : blend_columns<0>(line, left, x, stop, to);
    }
    const int filled = most(end - strip.x, 0);
    std::memset(strip.values + filled * strip.channels, 0, (strip.width - filled) * strip.channels * sizeof(float));
  }
};

}  // namespace fastseg
