#pragma once

#include "targets/cuda/emit/kernel_text.h"
#include "targets/cuda/matmul/gemm_nest.h"

namespace ferrite::cuda {

// Whether write_mma_gemm can run these parts.
bool suits_mma_loop(std::span<const GemmPart> parts);

// A matmul for GPUs from sm_80 on, which need have neither a copy engine nor wgmma. Gives its
// number of blocks.
//
// All threads fill the stages with cp.async, laid out as the copy engine would, and multiply with
// mma.sync. A warp has the rows and columns that wgmma would give it, so the epilogue is the same.
Expr write_mma_gemm(KernelText& kernel, const GemmNest& gemm);

}  // namespace ferrite::cuda
