// A mask's colours blended over its frame.
#pragma once

#include "pixels.h"

namespace fastseg {

struct OverlayJob {
  Image frame, mask, out;
  uintptr_t palette;  // bytes: [colours][3], repeated for ids past its end
  int colours;
  int opacity;  // of the colours, from 0 to 256
};

template <class Id>
struct OverlayPixel {
  OverlayJob job;

  FASTSEG_PIXEL void operator()(int n, int y, int x) const {
    uint32_t id = static_cast<uint32_t>(*job.mask.at<Id>(n, y, x));
    if (id >= static_cast<uint32_t>(job.colours)) id %= job.colours;
    const uint8_t* colour = reinterpret_cast<const uint8_t*>(job.palette) + 3 * id;
    const uint8_t* pixel = job.frame.at<uint8_t>(n, y, x);
    uint8_t* out = job.out.at<uint8_t>(n, y, x);
    const int opacity = job.opacity;
    for (int c = 0; c < 3; ++c) out[c] = (pixel[c] * (256 - opacity) + colour[c] * opacity + 128) >> 8;
  }
};

template <class Each>
void dispatch(const OverlayJob& job, Each each) {
  const auto run = [&](auto pixel) { each.pixel(pixel, job.out.batch, job.out.height, job.out.width); };
  job.mask.type == Type::uint8 ? run(OverlayPixel<uint8_t>{job}) : run(OverlayPixel<int32_t>{job});
}

}  // namespace fastseg
