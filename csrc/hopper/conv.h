// FP16 and INT8 convolution on Hopper's tensor cores: an implicit GEMM on tiles that are 8 pixels wide.
// A thread block is one or two warpgroups and two loader warps, and takes tile after tile.
#pragma once

#include <stdexcept>
#include <type_traits>

#include "epilogue.h"

namespace fastseg::hopper {

constexpr int kLoaderThreads = 64;

template <int Blocks, int Channels, class Sum>
FASTSEG_DEVICE void compute(const Params& params, const Work& work, Barriers barriers, Reader reader, int group) {
  const Problem& p = work.p;
  // Alternating groups hand over the tensor cores in turn, so that one's epilogue runs beside the other's
  // sum. Without the turns, a group could wait on a slot two phases early, which looks like none.
  const bool alternate = p.tile.alternate;
  const int index = alternate ? 0 : group, tile_step = work.tile_step * (alternate ? 2 : 1);
  const int first_row = index * p.finish.pool.rows * p.finish.pool.stride;
  Epilogue<Blocks, Channels> epilogue(params, work, group, barriers.skip(group));
  Sum sums[Blocks][Channels / 2];
  int tile = work.first_tile + (alternate ? group * work.tile_step : 0);
  for (int turn = group ^ 1; tile < p.tile.count; tile += tile_step, turn ^= 1) {
    const Part part = work.part(tile, index);
    epilogue.begin(sums, part);
    if (alternate && tile != work.first_tile) reader.pass_tile(p);
    if (alternate) wait(barriers.turn(group), turn);
    reader.sum(sums, work, first_row, alternate ? barriers.turn(group ^ 1) : 0);
    epilogue.finish(sums, part);
  }
  epilogue.end();
}

// The bounds allow 96 registers for up to 32 sums a thread, and 168 above. kernels/hopper.py counts on that.
template <int Blocks, int Channels, class Sum>
__global__ void __launch_bounds__(2 * kGroupThreads + kLoaderThreads, Blocks * Channels <= 64 ? 2 : 1)
    conv(const __grid_constant__ Params params) {
  const Problem& p = params.problem;
  const Work work(p);
  const uint32_t base = shared_address(shared_memory());
  const Barriers barriers{base + p.shared.barriers};
  const Ring patches{barriers.patches(), base + p.shared.patches, p.shared.patch_stages, p.shared.patch_slot};
  const Ring weights{barriers.weights(), base + p.shared.weights, p.shared.weight_stages, Channels * kLineBytes};
  const int warp = warp_index(), first_loader = 4 * p.tile.groups;
  if (threadIdx.x < Barriers::kCount) {
    init_barrier(barriers.first + 8 * threadIdx.x, threadIdx.x % 2 ? work.groups_in_tile : 1);
    show_writes_to_tma();
  }
  if (threadIdx.x == 64) prefetch(params.inputs[0]), prefetch(params.weights);
  if (threadIdx.x == 64 && p.finish.by_tma) prefetch(params.out);
  sync_block();
  let_next_kernel_start();

  if (warp < first_loader) {
    const Reader reader{patches, weights, threadIdx.x % kGroupThreads == 0};
    return compute<Blocks, Channels, Sum>(params, work, barriers, reader, warp / 4);
  }
  const int line = line_channels(std::is_same_v<Sum, int>);
  if (threadIdx.x % 32 == 0)
    warp == first_loader ? load_weights(params, work, weights) : load_patches(params, work, patches, line);
  if (p.tile.splits > 1) {  // a cluster's barrier counts every thread, and the epilogue passes it twice
    sync_warp();
    for (int i = 0; i < 2; ++i) arrive_in_cluster_with_no_writes(), wait_for_cluster();
  }
}

using Kernel = void (*)(Params);

// With integer sums, few layers are narrow enough for a tile of 32, and one of 256 was slower on an H100.
template <class Sum>
Kernel kernel_for(const Tile& tile) {
  const bool one = tile.blocks == 1;
  if constexpr (std::is_same_v<Sum, float>) {
    if (tile.channels == 32) return one ? conv<1, 32, Sum> : conv<2, 32, Sum>;
    if (tile.channels == 256 && one) return conv<1, 256, Sum>;
  }
  if (tile.channels == 64) return one ? conv<1, 64, Sum> : conv<2, 64, Sum>;
  if (tile.channels == 128) return one ? conv<1, 128, Sum> : conv<2, 128, Sum>;
  throw std::runtime_error("no kernel has this tile");
}

inline void launch_conv(const ConvJob& job, uintptr_t stream) {
  const auto map = [](const Boxes& boxes) { return boxes.data ? tensor_map(boxes) : TensorMap{}; };
  const Params params{
      {map(job.inputs[0]), map(job.inputs[1])}, map(job.weights), map(job.out), map(job.skip), job.problem};
  const Tile& tile = job.problem.tile;
  start(tile.int8 ? kernel_for<int>(tile) : kernel_for<float>(tile), params, job.thread_blocks,
        tile.groups * kGroupThreads + kLoaderThreads, job.problem.shared.bytes, tile.splits, stream);
}

}  // namespace fastseg::hopper
