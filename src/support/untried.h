#pragma once

#include "support/device.h"
#include "support/options.h"

namespace ferrite {

// Some kernels have run only on the CPU and on the emulator of CUDA: docs/operators.md lists them.
// Other devices get them only on request.
inline bool allows_untried_kernels(const Options& options, const Device& device) {
  return device.is_host() || options.enabled.contains("untried_kernels");
}

}  // namespace ferrite
