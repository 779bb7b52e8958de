#pragma once

#include "codegen/slices.h"

namespace ferrite {

// Makes a batch of matmuls of a single one, with an equal slice of K each, so that a small result
// can fill a chip. A map adds up their products in a fixed order, and does the epilogue.
SlicedPass split_k(const LoopNest& nest, int slices, Workspaces& workspaces);

}  // namespace ferrite
