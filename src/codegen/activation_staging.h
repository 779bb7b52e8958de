#pragma once

#include "codegen/nest_part.h"
#include "ir/contraction.h"

namespace ferrite {

struct StagedActivations {
  LoopNest staging;  // computes them once for all the columns, and stores them in the Dots' type
  LoopNest rest;     // has no statistics
};

StagedActivations stage_activations(const LoopNest& nest, const Contraction& contraction,
                                    Workspaces& workspaces);

}  // namespace ferrite
