#pragma once

#include "fuse/memory_budget.h"

namespace ferrite {

// Why a kernel was not fused with the one whose result it reads.
struct DeclinedFusion {
  int producer = 0, consumer = 0;  // an origin of each
  std::string reason;
};

// Turns the nests that inlining leaves into kernels: merges them in order of the traffic that
// saves. Buffers that nothing else needs go.
// Fusion never makes a kernel too large, or the program hold more memory than its budget.
std::vector<DeclinedFusion> fuse(Program& program, const MemoryBudget& budget);

// Saves launches: joins the small, independent kernels that are left between two calls.
void fuse_horizontally(Program& program, const MemoryBudget& budget);

}  // namespace ferrite
