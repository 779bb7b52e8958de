#pragma once

#include "ir/program.h"
#include "ir/target_info.h"

namespace ferrite {

// Joins the generated matmuls that share their activations, such as the projections to queries,
// keys and values, into one with the columns of all. No weight is moved. Returns how many launches
// that saves.
int share_matmul_launches(Program& program, const TargetInfo& target_info);

}  // namespace ferrite
