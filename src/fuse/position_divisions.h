#pragma once

#include "ir/nest.h"

namespace ferrite {

// Moves each division of a position by a constant into the index algebra, as a mask over a picture
// has them. That knows it to be small and not negative, and cutting a tile often removes it.
LoopNest with_position_divisions_as_indices(const LoopNest& nest);

}  // namespace ferrite
