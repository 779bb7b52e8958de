#pragma once

#include "ir/graph.h"
#include "ir/target_info.h"

namespace ferrite {

// An addmm copies what it adds to. Where that is a product that nothing else needs, as in a sum of
// products over chunks, this has it add in place. Returns how many it changed.
int accumulate_matmuls_in_place(Graph& graph, const TargetInfo& target_info);

}  // namespace ferrite
