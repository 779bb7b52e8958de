#pragma once

#include "fuse/score_expansion.h"

namespace ferrite {

// The attention nest at `position`, with each factor loaded from a buffer of the type that it is
// multiplied in. Copies, casts and repeats on the way are read through; other maps are then stored
// and not inlined. For a kernel whose factors go from memory to the tensor cores untouched.
LoopNest with_stored_factors(const DataFlow& flow, int position, const LoopNest& nest);

// After inlining, gives each factor that is still no such load, or whose lines do not lie together
// and aligned, a buffer of its own. Likewise a boolean mask, as bits, and a bias that lies along
// neither rows nor keys. Returns the nests that fill those, which must precede the step.
std::vector<Step> copy_irregular_factors(Program& program, Step& step);

}  // namespace ferrite
