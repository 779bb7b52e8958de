#pragma once

#include "ir/program.h"
#include "ir/target_info.h"

namespace ferrite {

// Makes one nest of a product, any maps of it, a softmax, perhaps dropout, and a second product, so
// that the scores are never stored. A call of PyTorch's fused attention becomes such a nest too,
// where that is faster.
//
// Runs before inlining, which then gives the operands their prologues. Returns how many it made.
int generate_attention(Program& program, const Graph& graph, const TargetInfo& target_info);

}  // namespace ferrite
