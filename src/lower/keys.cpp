#include "lower/keys.h"

namespace ferrite {
namespace {

// Negative floats fall as their bits rise. This is its own inverse.
Scalar with_negatives_reversed(Scalar bits) {
  const Scalar sign = bits >> (8 * byte_size(bits.dtype()) - 1);
  return bits ^ (sign & highest_like(bits));
}

}  // namespace

DType key_type(DType type) { return byte_size(type) > 4 ? DType::I64 : DType::I32; }

Scalar key_of_bits(Scalar x) {
  const DType type = key_type(x.dtype());
  return is_float(x.dtype()) ? with_negatives_reversed(x.reinterpreted(type)) : x.to(type);
}

Scalar key_of(Scalar x) {
  const Scalar key = key_of_bits(x);
  return is_float(x.dtype()) ? where(is_nan(x), highest_like(key), key) : key;
}

Scalar key_of_extreme(Scalar x, bool is_least) {
  const Scalar key = key_of(x);
  if (!is_least) return key;
  return is_float(x.dtype()) ? where(is_nan(x), key, ~key) : ~key;
}

Scalar number_of(Scalar key, DType type) {
  return is_float(type) ? with_negatives_reversed(key).reinterpreted(computed(type)) : key.to(type);
}

}  // namespace ferrite
