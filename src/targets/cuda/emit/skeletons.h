#pragma once

#include "ir/attention_nest.h"
#include "targets/cuda/emit/kernel_text.h"

// The mappings from threads to points. Each writes the kernel's body and gives its number of
// blocks. A block has outer_threads * inner_threads threads, a multiple of a warp.
namespace ferrite::cuda {

// A thread takes `unroll` packs. With a tile axis they are neighbours along it, and the block is
// outer_threads along that axis by inner_threads along the last.
Expr write_map(KernelText& kernel);

// A row belongs to inner_threads adjacent threads in each of `cluster` blocks. In a map the row is
// the last axis, and each block takes one stretch of it.
Expr write_rows(KernelText& kernel);

// Adjacent threads take adjacent packs of rows, and inner_threads threads share each pack.
Expr write_columns(KernelText& kernel);

// A contraction on tensor cores, as its WarpLayout says. Weights go from memory to registers, in
// packs along K in a Row and along the columns in a Column. Shared memory only merges the warps'
// sums.
Expr write_few_rows(KernelText& kernel, const std::optional<Prologue>& prologue);

// Attention likewise. A warp takes `rows_each` keys at a time, and skips those that are not
// visible.
Expr write_few_queries(KernelText& kernel, const Visibility& visibility);

}  // namespace ferrite::cuda
