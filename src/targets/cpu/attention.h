#pragma once

#include "codegen/split.h"
#include "ir/attention_nest.h"

namespace ferrite::cpu {

bool beats_fused_attention(const AttentionProblem& problem, const Chip& chip);
bool tiles_attention(const AttentionProblem& problem, const Chip& chip);

// A block of `rows_each` rows meets each tile of keys, `unroll` rows at a time.
Tiling attention_tiling(const LoopNest& nest, const Workload& workload, const Chip& chip);

// The prelude has the loops and the two products. This writes the nest's own operations, as
// functions that each fill or read one row of a tile.
KernelSource emit_attention(const Phase& phase, const Assumptions& assumptions, const Chip& chip,
                            const std::string& name);

}  // namespace ferrite::cpu
