#pragma once

#include "codegen/nest_part.h"

namespace ferrite {

// What a nest takes so often that it pays to lay it out first, in its computed type and contiguous
// along the pack axis: a contraction's activations, or else the loads that are scattered along that
// axis and the same at many points of the others, and the costly values that a short run shares.
std::vector<OpId> operands_to_pack(const LoopNest& nest, Skeleton skeleton);

struct PackedOperands {
  std::vector<LoopNest> packings;
  LoopNest rest;
};

// Moves them to launches of their own.
PackedOperands pack_operands(const LoopNest& nest, Skeleton skeleton, Workspaces& workspaces);

}  // namespace ferrite
