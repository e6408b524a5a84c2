#include <algorithm>

#include "launch.h"

namespace fastseg {
namespace {

constexpr int kColumns = 32, kRows = 4, kItems = 256, kGridLimit = 65535;

template <class Pixel>
__global__ void __launch_bounds__(kColumns * kRows)
    each_pixel(const Pixel pixel, int batch, int rows, int columns) {
  wait_for_previous_kernel();
  let_next_kernel_start();
  const int x = blockIdx.x * kColumns + threadIdx.x;
  if (x >= columns) return;
  for (int n = blockIdx.z; n < batch; n += gridDim.z)
    for (int y = blockIdx.y * kRows + threadIdx.y; y < rows; y += gridDim.y * kRows) pixel(n, y, x);
}

template <class Item>
__global__ void __launch_bounds__(kItems) each_item(const __grid_constant__ Item item, unsigned count) {
  wait_for_previous_kernel();
  let_next_kernel_start();
  if (const unsigned index = blockIdx.x * kItems + threadIdx.x; index < count) item(index);
}

// `__host__` only because the kernels that call these are.
template <int Threads>
struct Team {
  template <class Work>
  FASTSEG_PIXEL void each(int count, Work work) const {
#ifdef __CUDA_ARCH__
    FASTSEG_ROLLED
    for (int i = threadIdx.x; i < count; i += Threads) work(i);
    __syncthreads();
#endif
  }
  FASTSEG_PIXEL int claim(int& counter) const {
#ifdef __CUDA_ARCH__
    return atomicAdd(&counter, 1);
#else
    return 0;
#endif
  }
};

template <class Block>
__global__ void __launch_bounds__(Block::kThreads) each_block(const __grid_constant__ Block block) {
  __shared__ typename Block::Shared shared;
  wait_for_previous_kernel();
  let_next_kernel_start();
  block(blockIdx.x, shared, Team<Block::kThreads>{});
}

struct Launcher {
  static constexpr bool kOnHost = false;

  Queue queue;

  template <class Item>
  void item(const Item& kernel, unsigned count) const {
    launch(each_item<Item>, {dim3((count + kItems - 1) / kItems), dim3(kItems)}, queue, kernel, count);
  }

  template <class Pixel>
  void pixel(const Pixel& kernel, int batch, int rows, int columns) const {
    const dim3 blocks((columns + kColumns - 1) / kColumns, std::min((rows + kRows - 1) / kRows, kGridLimit),
                      std::min(batch, kGridLimit));
    launch(each_pixel<Pixel>, {blocks, dim3(kColumns, kRows)}, queue, kernel, batch, rows, columns);
  }

  template <class Block>
  void block(const Block& kernel, int count) const {
    launch(each_block<Block>, {dim3(count), dim3(Block::kThreads)}, queue, kernel);
  }
};

}  // namespace

void run_on_gpu(const Job& job, int device, const Queue& queue) {
  check(cudaSetDevice(device));
  std::visit([&](const auto& chosen) { dispatch(chosen, Launcher{queue}); }, job);
}

std::string gpu_problem(int device) {
  cudaFuncAttributes attributes;
  cudaError_t status = cudaSetDevice(device);
  if (status == cudaSuccess) status = cudaFuncGetAttributes(&attributes, each_pixel<OverlayPixel<uint8_t>>);
  if (status == cudaSuccess) return "";
  cudaGetLastError();
  if (status == cudaErrorInsufficientDriver)
    return "the CUDA kernels need an NVIDIA driver for CUDA " + std::to_string(CUDART_VERSION / 1000) +
           " (CUDA 13 needs driver 580)";
  return std::string("the CUDA kernels cannot start: ") + cudaGetErrorString(status);
}

}  // namespace fastseg
