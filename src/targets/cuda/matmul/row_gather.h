#pragma once

#include "targets/cuda/matmul/gemm_text.h"

// The copy engine cannot gather, so the whole of the producer's warpgroup copies a gathered A, 16
// bytes at a time. Eight threads share a line.
namespace ferrite::cuda {

inline constexpr int kMostGatheredRows =
    128;  // in a tile: a thread holds the place of each of its own

// Finds where this thread's rows of the tile in hand lie.
void locate_gathered_rows(GemmText& text);

// Copies their lines at `depth` into the pipeline's stage, under its barrier.
void copy_gathered_lines(GemmText& text);

}  // namespace ferrite::cuda
