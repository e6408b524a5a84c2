// Compiled once for each instruction set, which FASTSEG_SET names.
#include "direct.h"
#include "winograd.h"

#define FASTSEG_QUOTE(name) #name
#define FASTSEG_NAME(name) FASTSEG_QUOTE(name)

namespace fastseg::cpu {
namespace {

int shares(const Convolution& job) { return Layout(job).shares(); }

size_t scratch_bytes(const Convolution& job) {
  const Layout layout(job);
  Scratch scratch{nullptr};
  job.method == Method::winograd ? void(Winograd(layout, scratch)) : void(Direct(layout, scratch));
  return scratch.used;
}

void run(const Convolution& job, int share, char* memory) {
  const Layout layout(job);
  Scratch scratch{memory};
  job.method == Method::winograd ? Winograd(layout, scratch).run(share) : Direct(layout, scratch).run(share);
}

}  // namespace

extern const Kernels FASTSEG_SET{FASTSEG_NAME(FASTSEG_SET), kLanes, kPanel, shares, scratch_bytes, run};

}  // namespace fastseg::cpu
