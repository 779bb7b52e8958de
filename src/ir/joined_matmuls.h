#pragma once

#include "ir/nest.h"

// Matmuls that share a launch. Their nest has the columns of all, one after another, and each
// keeps its own Dots and its own epilogue, masked to its columns. The axes are batches, rows,
// columns and K.
namespace ferrite {

// Whether two matmuls multiply the same activations, and each has a known number of columns.
bool can_join_matmuls(const LoopNest& first, const LoopNest& second);

LoopNest join_matmuls(std::span<const LoopNest> matmuls);

// The matmuls that were joined, or else the nest itself.
std::vector<LoopNest> parts_of_matmul(const LoopNest& nest);

}  // namespace ferrite
