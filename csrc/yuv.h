// A decoder's frame, read as upright RGB. The arithmetic is in integers, so every device gives the same bytes.
#pragma once

#include "lanes.h"

namespace fastseg {

// The layout and colours of `ir.Yuv`. An image is its luma, then its chroma. A height of 0 is no YUV.
struct Yuv {
  int height, width, chroma_height, chroma_width, halvings_y, halvings_x;
  bool interleaved;
  bool transposed, flip_y, flip_x;  // in this order
  int black, grey, luma, red_v, green_u, green_v, blue_u, shift;

  // The U of a stored pixel, and how far its V is from that.
  template <class T>
  FASTSEG_PIXEL const T* chroma(const T* samples, int row, int column) const {
    const int cell =
        least(row >> halvings_y, chroma_height - 1) * chroma_width + least(column >> halvings_x, chroma_width - 1);
    return samples + height * width + (interleaved ? 2 * cell : cell);
  }
  FASTSEG_PIXEL int to_v() const { return interleaved ? 1 : chroma_height * chroma_width; }
  FASTSEG_PIXEL int light(int sample) const { return luma * (sample - black) + (1 << (shift - 1)); }

  template <class Out, class T>
  FASTSEG_PIXEL Lanes<Out, 4> rgb(const T* samples, int y, int x) const {
    if (flip_y) y = (transposed ? width : height) - 1 - y;
    if (flip_x) x = (transposed ? height : width) - 1 - x;
    const int row = transposed ? x : y, column = transposed ? y : x;
    const T* colour = chroma(samples, row, column);
    const int u = colour[0] - grey, v = colour[to_v()] - grey;
    Lanes<int, 4> sum;
    sum.fill(light(samples[row * width + column]));
    sum.add(u, {0, green_u, blue_u, 0}), sum.add(v, {red_v, green_v, 0, 0});
    Lanes<Out, 4> bytes;
    bytes.read_bytes(sum, shift);
    return bytes;
  }
};

struct RgbJob {
  Image samples, out;
  Yuv yuv;
};

template <class T>
struct RgbPixel {
  RgbJob job;

  FASTSEG_PIXEL void operator()(int n, int y, int x) const {
    const auto rgb = job.yuv.rgb<int>(job.samples.at<T>(n, 0, 0), y, x);
    for (int c = 0; c < 3; ++c) job.out.at<uint8_t>(n, y, x)[c] = static_cast<uint8_t>(rgb.lane[c]);
  }
};

template <class Each>
void dispatch(const RgbJob& job, Each each) {
  const auto run = [&](auto pixel) { each.pixel(pixel, job.out.batch, job.out.height, job.out.width); };
  job.samples.type == Type::uint8 ? run(RgbPixel<uint8_t>{job}) : run(RgbPixel<uint16_t>{job});
}

}  // namespace fastseg
