#pragma once

#include "ir/program.h"

namespace ferrite {

// A matmul that loads its activations from where a gather of rows would have found them.
struct GatheringMatmul {
  LoopNest nest;  // it clamps the indices, since a failed check would stall the tensor cores
  // Checks them, into a value for each row of a buffer yet to be added. Empty if none is checked.
  std::optional<LoopNest> checks;
};

// Empty unless the map is such a gather, and the matmul reads its result row by row.
std::optional<GatheringMatmul> with_gathered_rows(const LoopNest& matmul, const LoopNest& map,
                                                  BufferId checked);

}  // namespace ferrite
