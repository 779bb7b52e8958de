#pragma once

#include "sym/expr.h"

namespace ferrite {

// Inclusive bounds in plain numbers. kNoLowerBound and kNoUpperBound stand for infinity.
struct Interval {
  int64_t low = 0, high = 0;

  bool operator==(const Interval&) const = default;
};

// Encloses the expression's values. A symbol has its value in `symbols`, or, if that is empty,
// any value within its bounds. Unlike range_of this always has an answer, if a loose one.
Interval interval_of(const Expr& expr, std::span<const int64_t> symbols = {});

}  // namespace ferrite
