// Starting a CUDA kernel, and its place in a chain of dependent launches.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>
#include <stdexcept>

#include "jobs.h"

namespace fastseg {

inline void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or the next call would report it again
  throw std::runtime_error(cudaGetErrorString(status));
}

struct Grid {
  dim3 blocks, threads;
  int shared_bytes = 0, cluster = 1;
};

template <class... Args>
void launch(void (*kernel)(Args...), const Grid& grid, const Queue& queue, const Args&... args) {
  cudaLaunchAttribute attributes[2]{};
  unsigned count = 0;
  if (queue.dependent) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (grid.cluster > 1) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {static_cast<unsigned>(grid.cluster), 1, 1};
  }
  const cudaLaunchConfig_t config{grid.blocks, grid.threads, static_cast<size_t>(grid.shared_bytes),
                                  reinterpret_cast<cudaStream_t>(queue.stream), attributes, count};
  check(cudaLaunchKernelEx(&config, kernel, args...));
}

// Until this returns, a dependent kernel may touch only what no earlier kernel writes or reads.
__device__ __forceinline__ void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

__device__ __forceinline__ void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

}  // namespace fastseg
