#pragma once

#include "runtime/kernel_source.h"
#include "targets/cuda/driver/driver.h"

namespace ferrite::cuda {

// The descriptor that a kernel takes by value, so a recorded launch holds its own copy. Each thread
// keeps those it has made lately. The GPU must be entered.
Driver::EncodedMap encode(const Driver& driver, const TensorMap& map, int64_t buffer_address,
                          std::span<const int64_t> symbols);

}  // namespace ferrite::cuda
