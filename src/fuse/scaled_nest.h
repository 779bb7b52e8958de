#pragma once

#include "ir/program.h"

namespace ferrite {

// A matmul of int8 or fp8 operands, with the axes of matmul_nest. Empty unless its scales are for
// whole tensors, rows or columns, which can be applied to the finished sums.
std::optional<LoopNest> scaled_nest(const Program& program, const Typed<Matmul>& step);

}  // namespace ferrite
