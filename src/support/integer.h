#pragma once

#include <bit>
#include <cstdint>

namespace ferrite {

// A zero divisor gives zero: it arises only in sizes of empty tensors, which nothing reads.
inline int64_t floor_quotient(int64_t a, int64_t b) {
  if (b == 0) return 0;
  return a / b - static_cast<int64_t>(a % b != 0 && (a < 0) != (b < 0));
}

inline int64_t floor_remainder(int64_t a, int64_t b) {
  return b == 0 ? 0 : a - floor_quotient(a, b) * b;
}

inline int64_t ceil_quotient(int64_t a, int64_t b) { return floor_quotient(a + b - 1, b); }

inline int64_t power_of_two_at_least(int64_t n) {
  return n <= 1 ? 1 : static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(n)));
}

inline int64_t power_of_two_at_most(int64_t n) {
  return n <= 1 ? 1 : static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(n)));
}

}  // namespace ferrite
