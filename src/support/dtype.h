#pragma once

#include <cstdint>
#include <string_view>

namespace ferrite {

enum class DType : uint8_t { Bool, U8, I8, I16, I32, I64, F16, BF16, F32, F64 };

constexpr bool is_float(DType type) { return type >= DType::F16; }
constexpr bool is_half(DType type) { return type == DType::F16 || type == DType::BF16; }
constexpr bool is_integer(DType type) { return type != DType::Bool && !is_float(type); }

// Half types exist only in memory: arithmetic on them is done in fp32.
constexpr DType computed(DType type) { return is_half(type) ? DType::F32 : type; }

int byte_size(DType type);

// "bf16", "i64", "bool": also the type's name in generated source.
std::string_view name_of(DType type);

// PyTorch's promotion of two tensor types.
DType promote(DType a, DType b);

// Whether it lies in the type's range, as an infinity or NaN does for floats.
bool is_in_range(double value, DType type);

int64_t lowest_integer(DType type);
int64_t highest_integer(DType type);

}  // namespace ferrite
