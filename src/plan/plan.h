#pragma once

#include "fuse/memory_budget.h"
#include "passes/rewrite.h"
#include "runtime/executable.h"

namespace ferrite {

struct Plan {
  Program program;
  // An instruction for each step. Its kernels have names and devices, but no code yet.
  Executable executable;
  std::vector<LoopNest> nests{};  // by kernel
  std::vector<int> batches{};     // likewise: the sets of arguments that a launch takes
};

// Decides how each step runs, and when each buffer is made, reused and let go.
Plan make_plan(Program program, const TargetInfo& target_info, const MemoryBudget& budget,
               Rewrites& rewrites, std::vector<Segment> segments = {});

void append(std::string& out, const Plan& plan);

}  // namespace ferrite
