#pragma once

#include "fuse/memory_budget.h"
#include "ir/target_info.h"

namespace ferrite {

// Gives one launch to many independent nests that differ only in their buffers and their length:
// an optimiser's updates, the norms of its gradients, the pieces of a long cat. Horizontal fusion
// would need code for each. Returns the launches saved.
int batch_launches(Program& program, const TargetInfo& target_info, const MemoryBudget& budget);

}  // namespace ferrite
