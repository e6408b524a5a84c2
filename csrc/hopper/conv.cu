// Built for sm_90a alone, which is what has `wgmma`.
#include "ptx.h"
// The kernel is written on top of ptx.h.
#include "conv.h"

namespace fastseg {

void convolve_on_hopper(const hopper::ConvJob& job, int device, uintptr_t stream) {
  check(cudaSetDevice(device));
  hopper::launch_conv(job, stream);
}

}  // namespace fastseg
