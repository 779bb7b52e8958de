#pragma once

#include "lower/builder.h"

namespace ferrite {

// A run of members, cut into consecutive segments at offsets that only the device may know.
class Segments {
 public:
  // One term of a sum: that of a member, in a column. It is not used where the mask is false.
  using Term = std::function<Scalar(Point&, const Expr& member, const Expr& column, Scalar mask)>;

  // The first segment starts at 0 and the last ends with the members, whatever the offsets say.
  // `length` is that of every segment, if they are known to be equal.
  Segments(Builder& b, Tensor offsets, Expr count, Expr members, std::optional<Expr> length = {});
  // The offsets also say where the first segment starts and the last ends.
  static Segments between(Builder& b, const Tensor& offsets, const Expr& members);

  // These give an i64. A member outside all segments gets the nearest.
  Scalar start_of(Point& p, const Expr& segment) const;
  Scalar length_of(Point& p, const Expr& segment) const;
  Scalar segment_of(Point& p, const Expr& member) const;

  // A tensor [segments, width] of sums, or of the maxima of integers. It is an error at run time if
  // the offsets fall.
  Tensor reduced(Reducer reducer, DType dtype, const Expr& width, const Term& term) const;

 private:
  Tensor reduced_past(const Expr& slots, Reducer reducer, DType dtype, const Expr& width,
                      const Term& term) const;

  Builder& b_;
  Tensor offsets_;
  Expr count_, members_;
  std::optional<Expr> length_;
  bool has_ends_ = false;
};

// Makes it an error at run time if the integer is not 0.
void require_zero(Builder& b, const Formula& integer);

}  // namespace ferrite
