#pragma once

#include "plan/plan.h"

namespace ferrite {

// Fills in what passes into and out of each captured segment of the plan.
void find_boundaries(Plan& plan, const CaptureRequest& request, int public_outputs);

}  // namespace ferrite
