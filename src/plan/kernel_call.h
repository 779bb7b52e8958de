#pragma once

#include "plan/plan.h"

namespace ferrite {

// `overwritten` maps operands to the results that take their memory.
KernelCall make_kernel_call(const Program& program, const Step& step,
                            const std::map<BufferId, BufferId>& overwritten = {});

}  // namespace ferrite
