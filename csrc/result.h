// What the layers that are bound by memory have in common. Each is a job whose `fill(patch)` computes a patch of
// its result: a Piece in a GPU's layout, a Strip in a CPU's. The patch then applies the epilogue and stores itself.
//
//   patch.pixels(f)        calls f(x, run) for each of its pixels, where the run is that pixel's channels
//   patch.whole()          all of its values as one run
//   patch.read(pointer)    the channels of a source, from the patch's first on
//   run.map(f, from...)    sets each value to f(value, from[channel]...). `f` of `pixels` must call it.
#pragma once

#include <type_traits>

#include "steps.h"

namespace fastseg {

struct Output {
  Image image;
  int written;         // channels, of which those past the image's are set to zero
  bool padded;         // whether this and the sources have a GPU's layout
  uintptr_t overflow;  // an int that is set if a value does not fit FP16, or null

  FASTSEG_PIXEL int pixels() const { return image.batch * image.height * image.width; }
  FASTSEG_PIXEL void note_overflow() const {
    if (overflow) *reinterpret_cast<int*>(overflow) = 1;
  }
};

struct Result : Output {
  static constexpr int kMostSteps = 40;  // a kernel's arguments have 4 KiB

  Steps<kMostSteps> steps;
};

// A patch's first pixel and channel. Where `shares` patches are added up, each takes its share of the terms.
struct Place {
  int n, y, x, c;
  int share = 0, shares = 1;
};

template <class From>
struct Weighted {
  float weight;
  From from;

  template <class Index>
  FASTSEG_PIXEL float operator[](Index i) const { return weight * from[i]; }
};

template <class From>
FASTSEG_PIXEL Weighted<From> weighted(float weight, From from) { return {weight, from}; }

template <int Value>
using Fixed = std::integral_constant<int, Value>;

// Calls `take` with up to four indices at a time, so that their loads are in flight together.
template <class Take>
FASTSEG_PIXEL void in_fours(int first, int end, int step, Take take) {
  int i = first;
  FASTSEG_ROLLED
  for (; i + 3 * step < end; i += 4 * step) take(i, i + step, i + 2 * step, i + 3 * step);
  if (i + 2 * step < end) take(i, i + step, i + 2 * step);
  else if (i + step < end) take(i, i + step);
  else if (i < end) take(i);
}

struct Sum {
  template <class... Terms>
  FASTSEG_PIXEL float operator()(float sum, Terms... terms) const { return (sum + ... + terms); }
};

// A NaN beats every number.
struct Largest {
  template <class... Terms>
  FASTSEG_PIXEL float operator()(float best, Terms... terms) const {
    return ((best = terms > best ? terms : best, best = terms != terms ? terms : best), ...);
  }
};

}  // namespace fastseg
