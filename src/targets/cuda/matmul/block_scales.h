#pragma once

#include "targets/cuda/matmul/gemm_text.h"

// Scales for blocks of fp8 factors multiply each step's sums as those are promoted. A thread loads
// its own a step ahead, so that it never waits for them.
namespace ferrite::cuda {

// Before the main loop, and at the start of each of its steps.
void load_first_scales(GemmText& text);
void advance_scales(GemmText& text);

// The scale of sum `i` in this block of rows.
std::string scale_of_sum(const GemmText& text, int block);

}  // namespace ferrite::cuda
