// A patch in a GPU's layout: the channels of one pixel that one thread loads at once.
#pragma once

#include "result.h"

namespace fastseg {

template <class T, int N>
struct Piece : Place {
  using Element = T;
  using Values = Pack<float, N>;
  static constexpr int kLanes = N;

  Values value{};

  static FASTSEG_PIXEL int in_pixel(const Output& out) { return (out.written + N - 1) / N; }
  static FASTSEG_PIXEL Piece of(const Output& out, unsigned pixel, int c) {
    const unsigned row = pixel / out.image.width, n = row / out.image.height;
    return {{int(n), int(row - n * out.image.height), int(pixel - row * out.image.width), c}};
  }
  static FASTSEG_PIXEL Piece of(const Output& out, unsigned index) {
    return of(out, index / in_pixel(out), index % in_pixel(out) * N);
  }

  template <class Work>
  FASTSEG_PIXEL void pixels(Work work) { work(x, *this); }
  FASTSEG_PIXEL Piece& whole() { return *this; }
  template <class From>
  FASTSEG_PIXEL Pack<From, N> read(const From* pixel) const { return load<N>(pixel + c); }
  template <class Function, class... From>
  FASTSEG_PIXEL void map(Function function, const From&... from) {
    FASTSEG_UNROLL
    for (int i = 0; i < N; ++i) value.lane[i] = function(value.lane[i], from[i]...);
  }
  template <class Make>
  FASTSEG_PIXEL void set(Make make) { value = make(0); }

  FASTSEG_PIXEL Values operand(const Step& step, int n, int y, int x) const {
    const Image& in = step.operand;
    Piece other{};
    const auto take = [&](auto from) { other.map([](float, float v) { return v; }, from); };
    if (step.one_channel) {
      const float v = in.type == Type::float16 ? float(*in.at<Half>(n, y, x)) : *in.at<float>(n, y, x);
      other.map([=](float) { return v; });
    } else {
      in.type == Type::float16 ? take(read(in.at<Half>(n, y, x))) : take(read(in.at<float>(n, y, x)));
    }
    return other.value;
  }

  FASTSEG_PIXEL void finish(const Result& result) {
    if (c < result.image.channels)
      apply(result.steps, value, [&](const Step& step) {
        return sample<N>(step, n, y, x, [&](int n, int y, int x) { return operand(step, n, y, x); });
      });
    finish(static_cast<const Output&>(result));
  }

  FASTSEG_PIXEL void finish(const Output& out) {
    FASTSEG_UNROLL
    for (int i = 0; i < N; ++i) value.lane[i] = c + i < out.image.channels ? value.lane[i] : 0;
    if (out.image.type == Type::float32) return store(out.image.at<float>(n, y, x) + c, value);
    Pack<Half, N> halves;
    bool fits = true;
    FASTSEG_UNROLL
    for (int i = 0; i < N; ++i) halves.lane[i] = Half(value.lane[i]), fits &= fabsf(value.lane[i]) <= kHalfMax;
    if (!fits) out.note_overflow();
    store(out.image.at<Half>(n, y, x) + c, halves);
  }
};

// Calls `use` with the kind of piece that reads this image.
template <class Use>
void with_piece(const Image& in, Use use) {
  if (in.type == Type::float32) return use(Piece<float, 4>{});
  in.channels <= 4 ? use(Piece<Half, 4>{}) : use(Piece<Half, 8>{});
}

template <class Job, class Patch>
struct PieceItem {
  Job job;

  FASTSEG_PIXEL void operator()(unsigned index) const {
    Patch piece = Patch::of(job.out, index);
    if (piece.c < job.out.image.channels) job.fill(piece);
    piece.finish(job.out);
  }
};

// For long sums with few results: several threads share the terms of each piece.
template <class Job, class Patch>
struct SharedPieces {
  static constexpr int kPieces = 16, kShares = 16, kThreads = kPieces * kShares;
  struct Shared {
    typename Patch::Values parts[kThreads];
  };

  Job job;

  template <class Team>
  FASTSEG_PIXEL void operator()(unsigned block, Shared& shared, Team team) const {
    const int first = block * kPieces, count = least(kPieces, job.out.pixels() * Patch::in_pixel(job.out) - first);
    team.each(kThreads, [&](int i) {
      if (i % kPieces >= count) return;
      Patch piece = Patch::of(job.out, first + i % kPieces);
      piece.share = i / kPieces, piece.shares = kShares;
      if (piece.c < job.out.image.channels) job.fill(piece);
      shared.parts[i] = piece.value;
    });
    team.each(count, [&](int i) {
      Patch piece = Patch::of(job.out, first + i);
      piece.value = shared.parts[i];
      FASTSEG_ROLLED
      for (int part = i + kPieces; part < kThreads; part += kPieces)
        job.maximum ? piece.map(Largest{}, shared.parts[part]) : piece.map(Sum{}, shared.parts[part]);
      piece.finish(job.out);
    });
  }
};

template <class Job, class Each>
void in_pieces(const Job& job, Each each) {
  with_piece(job.in, [&](auto piece) {
    each.item(PieceItem<Job, decltype(piece)>{job}, job.out.pixels() * piece.in_pixel(job.out));
  });
}

template <class Job, class Each>
void in_shared_pieces(const Job& job, Each each) {
  with_piece(job.in, [&](auto piece) {
    using Block = SharedPieces<Job, decltype(piece)>;
    each.block(Block{job}, (job.out.pixels() * piece.in_pixel(job.out) + Block::kPieces - 1) / Block::kPieces);
  });
}

}  // namespace fastseg
