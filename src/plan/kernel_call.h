#pragma once

#include "plan/plan.h"

namespace ferrite {

KernelCall make_kernel_call(const Program& program, const Step& step);

}  // namespace ferrite
