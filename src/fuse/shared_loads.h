#pragma once

#include "ir/nest.h"

namespace ferrite {

// A load is unspecified where its mask is false, so one of the same element under fewer conditions
// can stand for it. What is computed from the two is then shared as well.
LoopNest with_shared_loads(LoopNest nest);

}  // namespace ferrite
