#pragma once

#include "lower/program.h"

namespace ferrite {

// Replaces each Read: by the definition of the map it reads, where computing that again is cheaper
// than storing it, and otherwise by a Load. Unlike merging, this works through any view or gather.
void inline_maps(Program& program);

}  // namespace ferrite
