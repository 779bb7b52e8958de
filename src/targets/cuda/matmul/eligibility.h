#pragma once

#include "runtime/eligibility.h"
#include "targets/cuda/tilings/tilings.h"

namespace ferrite::cuda {

// As Target::eligibility_of: when a generated matmul may gain enough over the library to repay a
// build.
Eligibility gemm_eligibility(const LoopNest& nest, const Hardware& hardware, bool is_forced);

}  // namespace ferrite::cuda
