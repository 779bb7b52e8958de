#pragma once

#include "lower/scalar.h"

// Integers that are in the order of the numbers that they stand for, so that one comparison or one
// atomic operation serves every type.
namespace ferrite {

DType key_type(DType type);

// -0 is just below +0, and every NaN is the greatest. No float's key is the least integer.
Scalar key_of(Scalar x);
// Likewise, but a NaN goes by its bits: one with a sign is below all numbers.
Scalar key_of_bits(Scalar x);
// The greatest of these keys is that of the maximum, or of the minimum, and NaN wins either.
Scalar key_of_extreme(Scalar x, bool is_least);

// The number of this type that has the key.
Scalar number_of(Scalar key, DType type);

}  // namespace ferrite
