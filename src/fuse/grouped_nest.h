#pragma once

#include "ir/program.h"

namespace ferrite {

// A grouped matmul as a Dot over [groups, rows, columns] x [K], if it has no scales. The axis that
// the offsets divide counts from its group's start, and is masked from the group's length on.
// Offsets are clamped, so that wrong ones reach no other memory.
std::optional<LoopNest> grouped_nest(const Program& program, const Matmul& matmul);

// Where the offsets divide the rows: the matmul as if all rows were of the first group, which takes
// an epilogue as a plain one does.
std::optional<LoopNest> one_group_nest(const Program& program, const Matmul& matmul);

// That nest, with whatever it has taken in, over the axes of grouped_nest.
std::optional<LoopNest> with_rows_in_groups(const Program& program, const Matmul& matmul,
                                            const LoopNest& one_group);

}  // namespace ferrite
