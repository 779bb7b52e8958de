#pragma once

#include "ir/program.h"
#include "ir/target_info.h"

namespace ferrite {

// Brings attention nests to their final axes, once they have been inlined into. Splitting the heads
// shows which of them share their keys. Gradients that recompute the same scores, as those of the
// keys and the values do, become one nest if a target that multiplies tiles takes it. Where the
// target streams the factors, one that cannot be streamed as it lies is copied first.
void arrange_attention(Program& program, const TargetInfo& target_info);

}  // namespace ferrite
