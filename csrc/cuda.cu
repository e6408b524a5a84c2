#include <algorithm>
#include <stdexcept>

#include "jobs.h"

namespace fastseg {
namespace {

constexpr int kColumns = 32, kRows = 4, kGridLimit = 65535;

template <class Pixel>
__global__ void __launch_bounds__(kColumns * kRows)
    each_pixel(const Pixel pixel, int batch, int rows, int columns) {
  const int x = blockIdx.x * kColumns + threadIdx.x;
  if (x >= columns) return;
  for (int n = blockIdx.z; n < batch; n += gridDim.z)
    for (int y = blockIdx.y * kRows + threadIdx.y; y < rows; y += gridDim.y * kRows) pixel(n, y, x);
}

struct Launcher {
  cudaStream_t stream;

  template <class Pixel>
  void operator()(const Pixel& pixel, int batch, int rows, int columns) const {
    const dim3 grid((columns + kColumns - 1) / kColumns, std::min((rows + kRows - 1) / kRows, kGridLimit),
                    std::min(batch, kGridLimit));
    each_pixel<<<grid, dim3(kColumns, kRows), 0, stream>>>(pixel, batch, rows, columns);
  }
};

void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

}  // namespace

void run_on_gpu(const Job& job, int device, uintptr_t stream) {
  check(cudaSetDevice(device));
  const Launcher each{reinterpret_cast<cudaStream_t>(stream)};
  std::visit([&](const auto& chosen) { dispatch(chosen, each); }, job);
  check(cudaGetLastError());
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
