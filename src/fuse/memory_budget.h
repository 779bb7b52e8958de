#pragma once

#include "ir/program.h"

namespace ferrite {

// How much memory a program may hold at once after fusion and reordering: a little more than it
// does as lowered, with one step for each operator in eager's order.
//
// Buffers whose sizes grow with different symbols cannot be weighed against each other before they
// run, so each such group, on each device, has a limit of its own. An input counts only if it is
// donated, as the others stay whatever the program does.
struct MemoryBudget {
  struct Cost {
    int group = 0;
    double bytes = 0;  // nominal
  };

  // A buffer that was made after lowering is not counted.
  Cost cost_of(BufferId id) const { return id < std::ssize(costs) ? costs[id] : Cost{}; }

  std::vector<Cost> costs;     // by buffer
  std::vector<double> limits;  // by group
};

// `inputs` are those of the graph that was lowered.
MemoryBudget budget_of(const Program& lowered, std::span<const Input> inputs);

}  // namespace ferrite
