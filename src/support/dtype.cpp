#include "support/dtype.h"

#include <algorithm>
#include <array>
#include <cfloat>
#include <cmath>
#include <limits>

namespace ferrite {

int byte_size(DType type) {
  static constexpr std::array kSizes{1, 1, 1, 2, 4, 8, 2, 2, 4, 8};
  return kSizes[static_cast<size_t>(type)];
}

std::string_view name_of(DType type) {
  static constexpr std::array kNames{"bool", "u8",  "i8",   "i16", "i32",
                                     "i64",  "f16", "bf16", "f32", "f64"};
  return kNames[static_cast<size_t>(type)];
}

DType promote(DType a, DType b) {
  const DType low = std::min(a, b);
  const DType high = std::max(a, b);
  if (low == DType::U8 && high == DType::I8) return DType::I16;
  if (low == DType::F16 && high == DType::BF16) return DType::F32;
  return high;
}

bool is_in_range(double value, DType type) {
  if (type == DType::Bool || type == DType::F64) return true;
  if (is_integer(type)) {
    return value >= static_cast<double>(lowest_integer(type)) &&
           value <= static_cast<double>(highest_integer(type));
  }
  const double most = type == DType::F16 ? 0x1.ffcp15 : type == DType::BF16 ? 0x1.fep127 : FLT_MAX;
  return !std::isfinite(value) || std::abs(value) <= most;
}

int64_t lowest_integer(DType type) {
  return type == DType::Bool || type == DType::U8 ? 0 : -highest_integer(type) - 1;
}

int64_t highest_integer(DType type) {
  if (type == DType::Bool) return 1;
  if (type == DType::U8) return 255;
  return std::numeric_limits<int64_t>::max() >> (64 - 8 * byte_size(type));
}

}  // namespace ferrite
