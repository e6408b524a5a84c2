// A frame to the network's input: resize, reorder, normalise and pad in one pass.
#pragma once

#include "pixels.h"

namespace fastseg {

// The layout of `ops.Pairing`: the pixel (y, x) holds the picture's (y * stride - top, x - left) in its first
// four channels, and the one below that in its last four. A stride of 0 is the plain layout.
struct Paired {
  int stride, top, left;
};

struct PreprocessJob {
  Image frame, out;
  Paired paired;
  Taps rows, columns;     // the picture has rows.size x columns.size pixels; the rest is zero
  uintptr_t gain, offset; // floats, one for each channel of `frame`
  bool swap_red_and_blue;
  uintptr_t overflow;     // an int that is set if a value does not fit FP16, or null
};

// Without `Resized`, there is one tap of weight 1 on each axis.
template <class In, class Out, bool Resized>
struct PreprocessPixel {
  PreprocessJob job;

  FASTSEG_PIXEL float normalised(int n, int y, int x, int channel) const {
    const int source = job.swap_red_and_blue && channel < 3 ? 2 - channel : channel;
    float sum = Resized ? 0 : job.frame.at<In>(n, job.rows.first(y), job.columns.first(x))[source];
    for (int r = 0; Resized && r < job.rows.count; ++r) {
      const In* row = job.frame.at<In>(n, job.rows.first(y) + r, job.columns.first(x)) + source;
      for (int s = 0; s < job.columns.count; ++s)
        sum += job.rows.weight(y, r) * job.columns.weight(x, s) * row[s * job.frame.pitch];
    }
    return sum * reinterpret_cast<const float*>(job.gain)[channel] +
           reinterpret_cast<const float*>(job.offset)[channel];
  }

  // Four channels, from c on, of the picture's pixel (y, x).
  FASTSEG_PIXEL Pack<Out, 4> four(int n, int y, int x, int c) const {
    const bool inside = unsigned(y) < unsigned(job.rows.size) && unsigned(x) < unsigned(job.columns.size);
    Pack<Out, 4> pack;
    for (int i = 0; i < 4; ++i) {
      const float value = inside && c + i < job.frame.channels ? normalised(n, y, x, c + i) : 0.0f;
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
    for (int c = 0; c < job.out.pitch; c += 4) {
      const Pack<Out, 4> pack = four(n, y, x, c);
      if (job.out.pitch % 4 == 0) {
        *reinterpret_cast<Pack<Out, 4>*>(out + c) = pack;
      } else {
        for (int i = 0; i < 4; ++i)
          if (c + i < job.out.pitch) out[c + i] = pack.lane[i];
      }
    }
  }
};

template <class In, class Out, class Each>
void dispatch_types(const PreprocessJob& job, Each each) {
  const auto run = [&](auto pixel) { each.pixel(pixel, job.out.batch, job.out.height, job.out.width); };
  const bool resized = job.rows.count > 1 || job.columns.count > 1;
  resized ? run(PreprocessPixel<In, Out, true>{job}) : run(PreprocessPixel<In, Out, false>{job});
}

template <class Each>
void dispatch(const PreprocessJob& job, Each each) {
  const bool bytes = job.frame.type == Type::uint8;
  if (job.frame.type == Type::float32) {  // a tensor on its way into the paired layout
    each.pixel(PreprocessPixel<float, Half, false>{job}, job.out.batch, job.out.height, job.out.width);
  } else if (job.out.type == Type::float16) {
    bytes ? dispatch_types<uint8_t, Half>(job, each) : dispatch_types<uint16_t, Half>(job, each);
  } else {
    bytes ? dispatch_types<uint8_t, float>(job, each) : dispatch_types<uint16_t, float>(job, each);
  }
}

}  // namespace fastseg
