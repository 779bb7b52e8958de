#pragma once

#include "fuse/memory_budget.h"
#include "ir/target_info.h"
#include "runtime/executable.h"

namespace ferrite {

// The host's time for launching the step.
double launch_microseconds(const Step& step);

// The first of the program's steps that cannot be captured.
std::optional<Segment::Cut> first_cut(const Program& program, const Graph& graph,
                                      const Device& device);

// Reorders the steps so that those that can be captured make few runs, if the budget allows. The
// segments' boundaries are left for the planner. `graph` is what the program was lowered from.
std::vector<Segment> partition(Program& program, const Graph& graph, const Device& device,
                               const TargetInfo& target_info, const MemoryBudget& budget);

}  // namespace ferrite
