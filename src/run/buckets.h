#pragma once

#include "loop/nest.h"
#include "schedule/tiling.h"
#include "sym/interval.h"

namespace ferrite {

// A range of one feature, and the value in it to tune for.
struct Stretch {
  int64_t low = 0, high = 0, typical = 0;

  bool is_open() const { return high == kNoUpperBound; }
};

// Shapes that are alike enough to share a tiling.
struct Bucket {
  Stretch row, breadth;
};

// Cuts the shapes that a nest can take into buckets, by two features. The *row* is the product of
// the reduced axes, and the *breadth* that of the outer ones. In a map, the row is the last of
// several axes, and the breadth counts all elements. A static feature has one stretch.
class Buckets {
 public:
  Buckets(const LoopNest& nest, const Chip& chip);

  int size() const { return static_cast<int>(buckets_.size()); }
  const Bucket& operator[](int index) const { return buckets_[index]; }
  int index_of(std::span<const int64_t> symbols) const;

  const Expr& row() const { return row_; }
  const Expr& breadth() const { return breadth_; }

 private:
  Expr row_, breadth_;
  std::vector<Bucket> buckets_;  // by row, then by breadth
  std::vector<int> bands_;       // the first bucket of each row stretch, and then size()
};

// "row 17..32, breadth 529.."
void append(std::string& out, const Bucket& bucket);

}  // namespace ferrite
