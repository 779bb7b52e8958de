#pragma once

#include <cmath>

#include "ir/body.h"

namespace ferrite {

// What masks do to one of attention's scores, or to its weights in a backward.
struct ScoreMasks {
  OpId is_shown = kNoOp;  // where it is false a score is at most `fill`, and every weight is zero
  OpId is_clear = kNoOp;  // where it is true no mask changes anything
  std::vector<OpId> unmasked{};  // for each sum, its score or weight there
  double fill = -HUGE_VAL;
};

// Adds them to the body. `sums` are its Attend, or its Weighs. A loaded addend is taken for a mask
// only under `trusts_loads`: it may as well be a bias, which is never clear.
ScoreMasks add_score_masks(Body& body, const std::vector<OpId>& sums, bool trusts_loads);

}  // namespace ferrite
