#pragma once

#include "ir/program.h"

namespace ferrite {

struct Merged {
  std::optional<LoopNest> nest{};
  const char* reason = "";  // why the merge was declined
};

// One nest that does the work of `first` and then of `second`, which share a buffer. What the
// first stores reaches the second without a load.
Merged merge(const Program& program, const LoopNest& first, const LoopNest& second);

// One nest that runs two independent flat maps side by side, the shorter masked.
std::optional<LoopNest> fuse_horizontally(const LoopNest& first, const LoopNest& second);

// Likewise for any two small ones over the same space.
std::optional<LoopNest> fuse_side_by_side(const LoopNest& first, const LoopNest& second);

}  // namespace ferrite
