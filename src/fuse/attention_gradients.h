#pragma once

#include "ir/program.h"
#include "ir/target_info.h"

namespace ferrite {

// Where a backward computes attention's weights again, as exponentials of products, each matmul
// that reads them or their gradient becomes a nest that computes them a tile at a time. The
// products go, so no scores are stored; where another matmul needs them, nothing changes.
//
// Runs before inlining. Returns how many nests it made.
int generate_attention_gradients(Program& program, const Graph& graph,
                                 const TargetInfo& target_info);

}  // namespace ferrite
