// Which kernel preprocesses a frame.
#pragma once

#include "preprocess_rows.h"

namespace fastseg {

template <class Reader, class Out, class Each>
void dispatch_taps(const PreprocessJob& job, Each each) {
  const auto run = [&](auto pixel) { each.pixel(pixel, job.out.batch, job.out.height, job.out.width); };
  const int count = job.rows.count == job.columns.count ? job.rows.count : 0;
  if (count == 1) return run(PreprocessPixel<Reader, Out, 1>{job});
  count == 2 ? run(PreprocessPixel<Reader, Out, 2>{job}) : run(PreprocessPixel<Reader, Out, 0>{job});
}

template <class Reader, class Each>
void dispatch_reader(const PreprocessJob& job, Each each) {
  job.out.type == Type::float16 ? dispatch_taps<Reader, Half>(job, each) : dispatch_taps<Reader, float>(job, each);
}

template <class Each>
void dispatch(const PreprocessJob& job, Each each) {
  const bool bytes = job.frame.type == Type::uint8;
  if constexpr (Each::kOnHost) {
    const Output out{job.out, job.out.channels};
    const auto run = [&](auto rows) { in_strips(rows, each); };
    if (const PreprocessRows<uint8_t> rows{job, out}; job.in_rows && rows.fits())
      return bytes ? run(rows) : run(PreprocessRows<uint16_t>{job, out});
  }
  if (job.frame.type == Type::float32) {  // a tensor on its way into the paired layout
    each.pixel(PreprocessPixel<Interleaved<float>, Half, 1>{job}, job.out.batch, job.out.height, job.out.width);
  } else if (job.yuv.height) {
    bytes ? dispatch_reader<Decoded<uint8_t>>(job, each) : dispatch_reader<Decoded<uint16_t>>(job, each);
  } else {
    bytes ? dispatch_reader<Interleaved<uint8_t>>(job, each) : dispatch_reader<Interleaved<uint16_t>>(job, each);
  }
}

}  // namespace fastseg
