#pragma once

#include "lower/builder.h"
#include "lower/views.h"

// Reductions for lowerings to build on. Results keep the reduced dimensions, with size 1.
namespace ferrite {

// Up to this many elements are combined in straight-line code, which can be inlined.
inline constexpr int kUnrolledElements = 4;

// The reduction of `value` over the inner dimensions of the point's loop.
Scalar add_reduce(Point& p, Reducer reducer, Scalar value, Scalar position = {});
// Likewise for the prefix that ends at the point.
Scalar add_scan(Point& p, Reducer reducer, Scalar value, Scalar second = {});

// Reduces over `dims` of the box `sizes`, accumulating in the type that `dtype` is computed in.
Tensor reduce(Builder& b, Reducer reducer, DType dtype, const Shape& sizes, const Dims& dims,
              const Formula& element, int unrolled = kUnrolledElements);

// The position of the first greatest or least element.
Tensor reduce_to_position(Builder& b, Reducer reducer, const Shape& sizes, const Dims& dims,
                          const Formula& element, int unrolled = kUnrolledElements);
// Likewise its label, an i64. The least label wins a tie.
Tensor reduce_to_label(Builder& b, Reducer reducer, const Shape& sizes, const Dims& dims,
                       const Formula& element, const Formula& label);

struct Moments {
  Tensor mean;
  Tensor squared_deviations;
};

Moments moments_of(Builder& b, const Tensor& x, const Dims& dims, DType dtype);

}  // namespace ferrite
