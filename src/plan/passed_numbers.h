#pragma once

#include "ir/program.h"
#include "ir/target_info.h"

namespace ferrite {

// A recording serves one value of each symbol that its kernels take. One that sizes nothing, such
// as a token's position, may be new in every call. This has a first step store what kernels need of
// such symbols, and has them load it. Returns whether it added that step.
bool pass_numbers_in_memory(Program& program, const Device& device, const TargetInfo& target_info);

}  // namespace ferrite
