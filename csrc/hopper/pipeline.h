// The sum. Two loader threads fill rings of weights and input patches by TMA, and warpgroups multiply them.
//
// A slot has two barriers. Its loader waits for `empty`, and announces the bytes that will complete `full`.
// Each group that reads the slot waits for `full`, and arrives at `empty` once its products are done.
#pragma once

#include "job.h"

namespace fastseg::hopper {

constexpr int kGroupThreads = 128;

FASTSEG_DEVICE int line_channels(bool int8) { return int8 ? kLineBytes : kLineBytes / 2; }

struct Params {
  TensorMap inputs[2], weights, out, skip;
  Problem problem;
};

// Barriers come in pairs. The first of each takes one arrival, and the second one for each reading group.
struct Barriers {
  static constexpr int kPatchStages = 8, kWeightStages = 16, kCount = 2 * (kPatchStages + kWeightStages + 4);
  uint32_t first;

  FASTSEG_DEVICE uint32_t patches() const { return first; }
  FASTSEG_DEVICE uint32_t weights() const { return patches() + 16 * kPatchStages; }
  FASTSEG_DEVICE uint32_t skip(int group) const { return weights() + 16 * (kWeightStages + group); }
  FASTSEG_DEVICE uint32_t turn(int group) const { return skip(2 + group); }
};

// It keeps addresses rather than an index, because small tiles wait for every instruction of their loop.
struct Ring {
  uint32_t first_barrier, first_slot;
  int stages, slot_bytes;
  uint32_t full = first_barrier, slot = first_slot, phase = 0;

  FASTSEG_DEVICE uint32_t empty() const { return full + 8; }
  FASTSEG_DEVICE void next() {
    full += 16, slot += slot_bytes;
    if (full == first_barrier + 16 * stages) full = first_barrier, slot = first_slot, phase ^= 1;
  }
  FASTSEG_DEVICE void pass(unsigned count) {
    const unsigned index = (full - first_barrier) / 16 + count, laps = index / stages, stage = index - laps * stages;
    full = first_barrier + 16 * stage, slot = first_slot + stage * slot_bytes, phase ^= laps & 1;
  }
  FASTSEG_DEVICE void fill(const TensorMap& map, int bytes, int c, int x, int y, int n) {
    wait(empty(), phase ^ 1);
    arrive_expecting(full, bytes);
    load_box(slot, map, full, c, x, y, n);
    next();
  }
};

// Where a warpgroup's part lies.
struct Part {
  int image, channel;
  int out_row, out_column;  // after the pool
  int row, column;          // before it
};

// This thread block's share of the problem.
struct Work {
  const Problem& p;
  int halvings, rank, first_tile, tile_step, groups_in_tile;

  FASTSEG_DEVICE explicit Work(const Problem& problem)
      : p(problem),
        halvings(p.tile.splits / 2 - p.tile.splits / 8),  // the logarithm of 1, 2, 4 or 8
        rank(blockIdx.x & (p.tile.splits - 1)),
        first_tile(blockIdx.x >> halvings),
        tile_step(gridDim.x >> halvings),
        groups_in_tile(p.tile.alternate ? 1 : p.tile.groups) {}

  // This block's range, when `count` things are divided among its cluster.
  FASTSEG_DEVICE int begin(int count) const { return count * rank >> halvings; }
  FASTSEG_DEVICE int end(int count) const { return count * (rank + 1) >> halvings; }

  // A tile's number counts its phase first, then its channels, then its place.
  FASTSEG_DEVICE int phase(unsigned tile) const { return tile & 3 * p.tile.doubled; }
  FASTSEG_DEVICE unsigned without_phase(unsigned tile) const { return tile >> 2 * p.tile.doubled; }

  FASTSEG_DEVICE Part part(unsigned number, int index) const {
    const Pool& pool = p.finish.pool;
    const unsigned tile = without_phase(number), place = tile / p.tile.channel_tiles, line = place / p.tile.across;
    const int row = ((line % p.tile.down * groups_in_tile + index) * pool.rows << p.tile.doubled) + phase(number) / 2;
    const int column = (place % p.tile.across * pool.columns << p.tile.doubled) + phase(number) % 2;
    return {int(line / p.tile.down), int(tile % p.tile.channel_tiles * p.tile.channels), row, column,
            row * pool.stride - pool.padding, column * pool.stride - pool.padding};
  }
};

// Weights never depend on the previous kernel, so they are on their way while it still runs.
FASTSEG_DEVICE void load_weights(const Params& params, const Work& work, Ring ring) {
  const Problem& p = work.p;
  FASTSEG_ROLLED
  for (unsigned tile = work.first_tile; tile < unsigned(p.tile.count); tile += work.tile_step) {
    const int channel = work.without_phase(tile) % p.tile.channel_tiles * p.tile.channels;
    FASTSEG_ROLLED
    for (int t = 0, before = 0; t < p.term_count; ++t) {
      const int chunks = p.terms[t].chunks, taps = p.terms[t].rows * p.terms[t].columns;
      const int end = before + work.end(chunks) * taps;
      FASTSEG_ROLLED
      for (int step = before + work.begin(chunks) * taps; step < end; ++step)
        ring.fill(params.weights, ring.slot_bytes, 0, channel, step, work.phase(tile));
      before += chunks * taps;
    }
  }
}

FASTSEG_DEVICE void load_patches(const Params& params, const Work& work, Ring ring, int line) {
  const Problem& p = work.p;
  FASTSEG_ROLLED
  for (int tile = work.first_tile; tile < p.tile.count; tile += work.tile_step) {
    const Part part = work.part(tile, 0);
    FASTSEG_ROLLED
    for (int t = 0; t < p.term_count; ++t) {
      const Term term = p.terms[t];
      const int top = (part.row * term.stride_y - term.top) >> p.tile.doubled;
      const int left = (part.column * term.stride_x - term.left) >> p.tile.doubled;
      const int first = term.first_input(part.channel);
      const int rows = term.halo ? 1 : term.rows, columns = term.halo ? 1 : term.columns;
      if (tile == work.first_tile && !p.settled) wait_for_previous_kernel();
      FASTSEG_ROLLED
      for (int chunk = work.begin(term.chunks), r = 0, s = 0; chunk < work.end(term.chunks);) {
        ring.fill(params.inputs[t], term.patch_bytes, first + chunk * line, left + s * term.dilation_x,
                  top + r * term.dilation_y, part.image);
        if (++s == columns) s = 0, ++r;
        if (r == rows) r = 0, ++chunk;
      }
    }
  }
}

// Describes swizzled lines to the tensor cores, in units of 16 bytes. The swizzle is a function of the
// address, so a matrix may start at any line.
struct Matrix {
  uint32_t start, layout;

  // In a cluster, an address holds the block's rank in its upper bits.
  FASTSEG_DEVICE Matrix(uint32_t address, int bytes_between_eight_lines)
      : start((address & 0x3ffff) / 16 | 1 << 16), layout(bytes_between_eight_lines / 16 | 1 << 30) {}
  FASTSEG_DEVICE uint64_t after(uint32_t units) const { return uint64_t{layout} << 32 | (start + units); }
};

// A warpgroup's end of both rings.
struct Reader {
  Ring patches, weights;
  bool leader;

  // Steps over a tile that the other group takes.
  FASTSEG_DEVICE void pass_tile(const Problem& p) {
    int steps = 0, loads = 0;
    FASTSEG_ROLLED
    for (int t = 0; t < p.term_count; ++t) {
      const Term& term = p.terms[t];
      steps += term.chunks * term.rows * term.columns;
      loads += term.chunks * (term.halo ? 1 : term.rows * term.columns);
    }
    weights.pass(steps), patches.pass(loads);
  }

  // The part's pixels begin `first_row` rows into each patch. `next_turn` is a barrier to signal once the
  // last product has been issued, or 0.
  template <class Sum, int Blocks, int Sums>
  FASTSEG_DEVICE void sum(Sum (&sums)[Blocks][Sums], const Work& work, int first_row, uint32_t next_turn) {
    constexpr int kLine = kLineBytes / 16;
    uint32_t used_patch = 0, used_weights = 0;  // released a step late, when their products are done
    FASTSEG_UNROLL
    for (int i = 0; i < Blocks * Sums; ++i) pin(sums[i / Sums][i % Sums]);
    FASTSEG_ROLLED
    for (int t = 0; t < work.p.term_count; ++t) {
      const Term term = work.p.terms[t];
      const int taps = term.rows * term.columns, row = term.patch_columns * kLine, across = term.dilation_x * kLine;
      const int to_next_row = term.dilation_y * row - (term.columns - 1) * across;
      const int loads = (work.end(term.chunks) - work.begin(term.chunks)) * (term.halo ? 1 : taps);
      FASTSEG_ROLLED
      for (int load = 0; load < loads; ++load) {
        Matrix left(patches.slot + 16 * first_row * row, 16 * row);
        int taps_left = term.halo ? taps : 1, columns_left = term.columns;
        wait(patches.full, patches.phase);
        FASTSEG_ROLLED
        do {
          const Matrix right(weights.slot, 8 * kLineBytes);
          wait(weights.full, weights.phase);
          begin_products();
          FASTSEG_UNROLL
          for (int k = 0; k < kLine; k += 2) {
            FASTSEG_UNROLL
            for (int i = 0; i < Blocks; ++i) multiply_add(sums[i], left.after(8 * i * row + k), right.after(k));
          }
          commit_products();
          wait_for_products<1>();
          release(used_patch), release(used_weights);
          used_patch = 0, used_weights = weights.empty();
          weights.next();
          left.start += --columns_left ? across : to_next_row;
          if (!columns_left) columns_left = term.columns;
        } while (--taps_left);
        used_patch = patches.empty();
        patches.next();
      }
    }
    release(next_turn);
    wait_for_products<0>();
    FASTSEG_UNROLL
    for (int i = 0; i < Blocks * Sums; ++i) pin(sums[i / Sums][i % Sums]);
    release(used_patch), release(used_weights);
  }

  FASTSEG_DEVICE void release(uint32_t barrier) const {
    if (leader && barrier) arrive(barrier);
  }
};

}  // namespace fastseg::hopper
