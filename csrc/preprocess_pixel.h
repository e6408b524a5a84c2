// A frame to the network's input: convert, turn, resize, reorder, normalise and pad in one pass.
#pragma once

#include "yuv.h"

namespace fastseg {

// The layout of `ops.Pairing`: the pixel (y, x) holds the picture's (y * stride - top, x - left) in its first
// four channels, and the one below that in its last four. A stride of 0 is the plain layout.
struct Paired {
  int stride, top, left;
};

struct PreprocessJob {
  Image frame, out;  // the channels of `out` include its padding
  Yuv yuv;  // how `frame` holds a picture of three channels, if it is a decoder's
  Paired paired;
  Taps rows, columns;     // the picture has rows.size x columns.size pixels; the rest is zero
  uintptr_t gain, offset; // floats, one for each channel of the picture, then zeros
  bool swap_red_and_blue;
  uintptr_t overflow;     // an int that is set if a value does not fit FP16, or null
  bool in_rows;           // whether `out` is FP32 in a CPU's layout, and `frame` holds integers
};

// A reader gives four channels of the picture, from c on. Those past its last are finite if it is.
template <class T>
struct Interleaved {
  static FASTSEG_PIXEL Lanes<float, 4> read(const PreprocessJob& job, int n, int y, int x, int c) {
    const T* pixel = job.frame.at<T>(n, y, x);
    const auto at = [&](int i) { return float(pixel[least(c + i, job.frame.channels - 1)]); };
    return {at(0), at(1), at(2), at(3)};
  }
};

template <class T>
struct Decoded {
  static FASTSEG_PIXEL Lanes<float, 4> read(const PreprocessJob& job, int n, int y, int x, int) {
    return job.yuv.rgb<float>(job.frame.at<T>(n, 0, 0), y, x);
  }
};

// `Count` is the number of taps on both axes, where knowing it lets the loops unroll, or 0.
template <class Reader, class Out, int Count>
struct PreprocessPixel {
  PreprocessJob job;

  FASTSEG_PIXEL Lanes<float, 4> resized(int n, int y, int x, int c) const {
    const int top = job.rows.first(y), left = job.columns.first(x);
    if (Count == 1) return Reader::read(job, n, top, left, c);
    Lanes<float, 4> sum;
    for (int r = 0; r < (Count ? Count : job.rows.count); ++r)
      for (int s = 0; s < (Count ? Count : job.columns.count); ++s)
        sum.add(job.rows.weight(y, r) * job.columns.weight(x, s), Reader::read(job, n, top + r, left + s, c));
    return sum;
  }

  // Four channels, from c on, of the network's pixel (y, x).
  FASTSEG_PIXEL Pack<Out, 4> four(int n, int y, int x, int c) const {
    Pack<Out, 4> pack{};
    if (unsigned(y) >= unsigned(job.rows.size) || unsigned(x) >= unsigned(job.columns.size)) return pack;
    Lanes<float, 4> pixel = resized(n, y, x, c);
    if (job.swap_red_and_blue && c == 0) pixel.swap_first_and_third();
    Lanes<float, 4> gain, offset;
    gain.read(reinterpret_cast<const float*>(job.gain) + c), offset.read(reinterpret_cast<const float*>(job.offset) + c);
    pixel.scale(gain, offset);
    FASTSEG_UNROLL
    for (int i = 0; i < 4; ++i) {
      const float value = pixel.lane[i];
      if constexpr (std::is_same_v<Out, Half>)
        if (job.overflow && !(fabsf(value) <= kHalfMax)) *reinterpret_cast<int*>(job.overflow) = 1;
      pack.lane[i] = Out(value);
    }
    return pack;
  }

  FASTSEG_PIXEL void operator()(int n, int y, int x) const {
    Out* out = job.out.at<Out>(n, y, x);
    if (const auto [stride, top, left] = job.paired; stride) {
      using Two = Pack<Pack<Out, 4>, 2>;
      *reinterpret_cast<Two*>(out) = {{four(n, y * stride - top, x - left, 0), four(n, y * stride - top + 1, x - left, 0)}};
      return;
    }
    for (int c = 0; c < job.out.channels; c += 4) {
      const Pack<Out, 4> pack = four(n, y, x, c);
      if (job.out.channels == 3) {
        out[0] = pack.lane[0], out[1] = pack.lane[1], out[2] = pack.lane[2];
      } else if (job.out.channels % 4 == 0) {
        store(out + c, pack);
      } else {
        for (int i = 0; i < 4; ++i)
          if (c + i < job.out.channels) out[c + i] = pack.lane[i];
      }
    }
  }
};

}  // namespace fastseg
