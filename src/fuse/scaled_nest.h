#pragma once

#include "ir/program.h"

namespace ferrite {

// A matmul of int8 or fp8 operands, with the axes of matmul_nest. Scales for whole tensors, rows
// or columns are applied to the finished sums, and those for blocks along K to the factors.
std::optional<LoopNest> scaled_nest(const Program& program, const Typed<Matmul>& step);

}  // namespace ferrite
