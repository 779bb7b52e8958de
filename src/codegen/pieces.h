#pragma once

#include "ir/contraction.h"

namespace ferrite {

// A stretch of an axis, and the nest without the tests of that axis that are decided there. Its
// extents and indices are unchanged.
struct Piece {
  int64_t begin = 0, end = 0;
  LoopNest nest;
};

// A matmul's columns, cut where a test such as a cat's changes and `grain` divides the position.
// One piece if there is no such place, or the columns are not one axis of a known length.
std::vector<Piece> pieces_of_columns(const LoopNest& nest, const Contraction& contraction,
                                     int64_t grain);

}  // namespace ferrite
