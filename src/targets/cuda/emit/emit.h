#pragma once

#include "codegen/source.h"
#include "codegen/split.h"

namespace ferrite::cuda {

// The CUDA C++ kernel that runs a phase. One that checks indices takes a last argument beyond
// those that KernelSource describes: whether to report a fault.
KernelSource emit_kernel(Phase phase, const Assumptions& assumptions, const std::string& name);

// The code, after the helpers that it uses.
std::string with_helpers(const std::string& code);

// A kernel of one thread that waits for as many clock cycles as its argument says.
KernelSource delay_source();

}  // namespace ferrite::cuda
