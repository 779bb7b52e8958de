#pragma once

#include "targets/cuda/matmul/gemm_nest.h"

namespace ferrite::cuda {

inline constexpr int kWgmmaDepthBytes = 32;

// Defines ptx_wgmma(sums, a, b, accumulates), by which a warpgroup multiplies 64 rows of A by this
// many columns of B, over that much of K. It cannot be a template of the prelude's, because the
// instruction names each of its registers.
std::string wgmma_definition(const Body& body, const GemmNest& gemm, int columns);

}  // namespace ferrite::cuda
