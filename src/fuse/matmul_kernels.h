#pragma once

#include "ir/program.h"
#include "ir/target_info.h"
#include "passes/rewrite.h"

namespace ferrite {

// For a target that multiplies whole tiles, makes one nest of a matmul of any size and the maps
// that read its product, or of a grouped matmul. The steps that it replaces stay as its other
// candidate.
//
// Runs after fusion, so that a nest's epilogue is the very kernel that would follow the library.
// It may add buffers. Returns how many matmuls it took.
int generate_matmuls(Program& program, const TargetInfo& target_info, Rewrites& rewrites);

}  // namespace ferrite
