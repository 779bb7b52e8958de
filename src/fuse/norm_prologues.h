#pragma once

#include "ir/program.h"
#include "ir/target_info.h"

namespace ferrite {

// Moves a norm, or any other map that needs sums of its row, into the generated matmul that alone
// reads it. Returns how many it moved.
int attach_norm_prologues(Program& program, const TargetInfo& target_info);

}  // namespace ferrite
