#pragma once

#include "targets/cuda/emit/kernel_text.h"

namespace ferrite::cuda {

// A matmul of any size, or several that share a launch, as its GemmShape says. Gives its number of
// blocks. This is Hopper's way; mma_loop.h has the other.
//
// The grid is persistent: a block stays on its multiprocessor, and takes tile after tile. One
// thread of its first warpgroup, the producer, has the copy engine fill stages of shared memory
// with steps along K. Two more warpgroups, the consumers, multiply them, and then run the epilogue
// on the sums in their registers. Either each takes half of a tile's rows, or they take tiles in
// turn (ping-pong), so that one's epilogue overlaps the other's main loop.
Expr write_gemm(KernelText& kernel);

}  // namespace ferrite::cuda
