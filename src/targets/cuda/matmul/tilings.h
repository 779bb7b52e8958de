#pragma once

#include "targets/cuda/tilings/tilings.h"

namespace ferrite::cuda {

// Ways to run the nest as a matmul of any size, the most promising first. None if it cannot be one.
std::vector<Tiling> gemm_tilings(const LoopNest& nest, const Workload& workload,
                                 const Hardware& hardware);

}  // namespace ferrite::cuda
