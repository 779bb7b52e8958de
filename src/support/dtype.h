#pragma once

#include <array>
#include <cstdint>
#include <limits>
#include <string_view>

namespace ferrite {

// The element types, in the order of promotion up to F64. Kernels only convert and copy fp8. They
// saturate to E4M3, which has no infinity.
enum class DType : uint8_t { Bool, U8, I8, I16, I32, I64, F16, BF16, F32, F64, E4M3, E5M2 };

struct DTypeInfo {
  enum class Kind : uint8_t { Bool, Unsigned, Signed, Float };

  std::string_view name;        // also the type's name in generated source
  std::string_view torch_name;  // as in torch.float32
  Kind kind;
  int bits;        // so that a packed type can have fewer than 8
  DType computed;  // narrow floats exist only in memory, and arithmetic on them is done in this
  double most;     // the largest finite value of a float
  uint8_t dlpack_code;
};

// All that is known of each type. A new one is a row here, and loads and stores in each target.
inline constexpr auto kDTypes = [] {
  using enum DType;
  using Kind = DTypeInfo::Kind;
  return std::to_array<DTypeInfo>({
      {"bool", "bool", Kind::Bool, 8, Bool, 0, 6},
      {"u8", "uint8", Kind::Unsigned, 8, U8, 0, 1},
      {"i8", "int8", Kind::Signed, 8, I8, 0, 0},
      {"i16", "int16", Kind::Signed, 16, I16, 0, 0},
      {"i32", "int32", Kind::Signed, 32, I32, 0, 0},
      {"i64", "int64", Kind::Signed, 64, I64, 0, 0},
      {"f16", "float16", Kind::Float, 16, F32, 0x1.ffcp15, 2},
      {"bf16", "bfloat16", Kind::Float, 16, F32, 0x1.fep127, 4},
      {"f32", "float32", Kind::Float, 32, F32, std::numeric_limits<float>::max(), 2},
      {"f64", "float64", Kind::Float, 64, F64, std::numeric_limits<double>::max(), 2},
      {"e4m3", "float8_e4m3fn", Kind::Float, 8, F32, 448, 10},
      {"e5m2", "float8_e5m2", Kind::Float, 8, F32, 57344, 12},
  });
}();
inline constexpr int kDTypeCount = kDTypes.size();

constexpr const DTypeInfo& info_of(DType type) { return kDTypes[static_cast<size_t>(type)]; }

constexpr bool is_float(DType type) { return info_of(type).kind == DTypeInfo::Kind::Float; }
constexpr bool is_half(DType type) { return is_float(type) && info_of(type).bits == 16; }
constexpr bool is_fp8(DType type) { return is_float(type) && info_of(type).bits == 8; }
constexpr bool is_integer(DType type) { return type != DType::Bool && !is_float(type); }
constexpr DType computed(DType type) { return info_of(type).computed; }
constexpr bool is_narrow_float(DType type) { return computed(type) != type; }
constexpr int byte_size(DType type) { return info_of(type).bits / 8; }
constexpr std::string_view name_of(DType type) { return info_of(type).name; }

// PyTorch's promotion of two tensor types. It has none for fp8, which here promotes as far as it
// must.
DType promote(DType a, DType b);

// Whether `value` lies in the type's range, as an infinity or NaN does for floats.
bool is_in_range(double value, DType type);

int64_t lowest_integer(DType type);
int64_t highest_integer(DType type);

}  // namespace ferrite
