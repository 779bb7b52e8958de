#pragma once

#include "ir/contraction.h"

namespace ferrite {

// A test that holds on one side of a position.
struct Threshold {
  int64_t position = 0;
  bool holds_below = false;
};

std::optional<Threshold> threshold_of(const Op& op, int axis);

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
