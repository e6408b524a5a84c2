// A warpgroup's part in shared memory, laid out as TMA wants it: first a skip, then the result, each in
// its own type. In either type, a line is touched only by the warp whose sums hold its pixel.
#pragma once

#include "pipeline.h"
#include "vectors.h"

namespace fastseg::hopper {

template <int Blocks, int Channels>
struct Staging {
  static constexpr int kPixels = Blocks * 64, kBoxBytes = kPixels * kLineBytes;
  using Sums = float[Blocks][Channels / 2];

  const Shared& shared;
  const int group, thread;

  template <class Vector>
  FASTSEG_DEVICE Vector& at(unsigned pixel, unsigned c) const {
    return *reinterpret_cast<Vector*>(shared_memory() + offset(pixel, c * (sizeof(Vector) / 8)));
  }

  static FASTSEG_DEVICE int boxes(bool int8) { return (Channels * (int8 ? 1 : 2) + kLineBytes - 1) / kLineBytes; }

  // `copy(address, first channel)`
  template <class Copy>
  FASTSEG_DEVICE void each_box(bool int8, Copy copy) const {
    FASTSEG_UNROLL
    for (int i = 0; i < boxes(false); ++i)
      if (i < boxes(int8)) copy(shared_address(&at<Words>(0, 0)) + i * kBoxBytes, i * line_channels(int8));
  }

  // Of every 8 channels, a thread has two sums for a pixel, then two for the pixel below. So a warp has 16
  // pixels of a block, and moves 16 channels of them at once in FP16.
  template <class Move>
  FASTSEG_DEVICE void each_fragment(Sums& sums, Move move) const {
    const uint32_t corner = shared_address(&at<Words>(thread / 32 * 16 + thread % 16, thread % 32 / 16 * 8));
    FASTSEG_UNROLL
    for (int c = 0; c < Channels; c += 16) {
      FASTSEG_UNROLL
      for (int i = 0; i < Blocks; ++i) move(sums[i] + c / 2, beyond(corner, i * 64, 2 * c));
    }
  }

  // In INT8, each thread moves its own pairs.
  template <class Move>
  FASTSEG_DEVICE void each_pair(Sums& sums, Move move) const {
    const uint32_t corner = offset(thread / 32 * 16 + thread % 32 / 4, thread % 4 * 2);
    FASTSEG_UNROLL
    for (int c = 0; c < Channels; c += 8) {
      FASTSEG_UNROLL
      for (int i = 0; i < 2 * Blocks; ++i) {
        uint8_t* pair = shared_memory() + beyond(corner, i / 2 * 64 + i % 2 * 8, c / 16 * 16) + c % 16;
        move(sums[i / 2] + c / 2 + i % 2 * 2, *reinterpret_cast<uint16_t*>(pair));
      }
    }
  }

 private:
  FASTSEG_DEVICE uint32_t offset(unsigned pixel, unsigned byte) const {
    const unsigned line = shared.staging + group * shared.staging_slot + byte / kLineBytes * kBoxBytes + pixel * kLineBytes;
    return line + (byte % kLineBytes ^ pixel % 8 * 16);
  }
  // By multiples of 8 pixels, and of 16 bytes whose bits the corner's own channel does not have.
  static FASTSEG_DEVICE uint32_t beyond(uint32_t corner, int pixels, int bytes) {
    return (corner ^ bytes % kLineBytes) + bytes / kLineBytes * kBoxBytes + pixels * kLineBytes;
  }
};

}  // namespace fastseg::hopper
