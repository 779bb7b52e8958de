#pragma once

#include "targets/triton/description.h"

namespace ferrite::triton {

// The best guess first, then the guesses most unlike it.
std::vector<Tiling> propose_tilings(const LoopNest& nest, const Workload& workload,
                                    const Description& description);

}  // namespace ferrite::triton
