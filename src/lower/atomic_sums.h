#pragma once

#include "lower/builder.h"

namespace ferrite {

// What one point adds, and where.
struct Addition {
  Shape index;
  Scalar value;
  Scalar mask{};
};

// Sums that start at zero, to which each point of a box adds atomically.
struct AtomicSums {
  DType dtype;  // as it is computed
  Shape sizes, points;
  std::function<Addition(Point&)> addition;

  // Whether so many points meet in so few cache lines that they would take turns. They then add to
  // many copies of the sums, which a reduction adds up.
  bool are_contended(const Builder& b) const { return copies(b) > 1; }
  Tensor sum(Builder& b) const;

 private:
  int64_t copies(const Builder& b) const;
};

// A tensor for scatters to add to.
Tensor zeros_for_sums(Builder& b, DType dtype, const Shape& sizes);

}  // namespace ferrite
