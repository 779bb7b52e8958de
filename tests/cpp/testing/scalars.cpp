#include "testing/scalars.h"

#include <bit>
#include <cmath>
#include <numbers>
#include <stdexcept>

#include "support/error.h"

namespace ferrite::testing {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

struct HalfFormat {
  int fraction_bits, bias;
  int infinity() const { return (2 * bias + 1) << fraction_bits; }
};

HalfFormat format_of(DType half) {
  return half == DType::F16 ? HalfFormat{10, 15} : HalfFormat{7, 127};
}

double decode(HalfFormat format, uint16_t bits) {
  const int magnitude = bits & 0x7fff;
  const int exponent = std::max(magnitude >> format.fraction_bits, 1);
  double value = std::ldexp(magnitude - ((exponent - 1) << format.fraction_bits),
                            exponent - format.bias - format.fraction_bits);
  if (magnitude >= format.infinity()) value = magnitude == format.infinity() ? kInfinity : NAN;
  return (bits & 0x8000) != 0 ? -value : value;
}

uint16_t encode(HalfFormat format, double value) {
  if (std::isnan(value)) return 0x7fff;
  int magnitude = format.infinity();
  if (std::isfinite(value)) {
    const int exponent = value == 0 ? 1 : std::max(std::ilogb(value) + format.bias, 1);
    const double steps = std::ldexp(std::abs(value), format.fraction_bits + format.bias - exponent);
    magnitude = std::min(magnitude, ((exponent - 1) << format.fraction_bits) +
                                        static_cast<int>(std::nearbyint(steps)));
  }
  return static_cast<uint16_t>(magnitude | (std::signbit(value) ? 0x8000 : 0));
}

double extreme(bool greatest, double a, double b) {
  if (std::isnan(a) || std::isnan(b)) return NAN;
  return greatest ? std::max(a, b) : std::min(a, b);
}

double on_floats(OpKind kind, double a, double b, double c) {
  switch (kind) {
    case OpKind::Neg: return -a;
    case OpKind::Abs: return std::abs(a);
    case OpKind::Add: return a + b;
    case OpKind::Sub: return a - b;
    case OpKind::Mul: return a * b;
    case OpKind::Min: return extreme(false, a, b);
    case OpKind::Max: return extreme(true, a, b);
    case OpKind::Div: return a / b;
    case OpKind::Fma: return std::fma(a, b, c);
    case OpKind::Fmod: return std::fmod(a, b);
    case OpKind::Pow: return std::pow(a, b);
    case OpKind::Atan2: return std::atan2(a, b);
    case OpKind::CopySign: return std::copysign(a, b);
    case OpKind::Hypot: return std::hypot(a, b);
    case OpKind::Floor: return std::floor(a);
    case OpKind::Ceil: return std::ceil(a);
    case OpKind::Trunc: return std::trunc(a);
    case OpKind::Rint: return std::nearbyint(a);
    case OpKind::Sqrt: return std::sqrt(a);
    case OpKind::Rsqrt: return 1 / std::sqrt(a);
    case OpKind::Exp: return std::exp(a);
    case OpKind::Exp2: return std::exp2(a);
    case OpKind::Expm1: return std::expm1(a);
    case OpKind::Log: return std::log(a);
    case OpKind::Log2: return std::log2(a);
    case OpKind::Log10: return std::log10(a);
    case OpKind::Log1p: return std::log1p(a);
    case OpKind::Sin: return std::sin(a);
    case OpKind::Cos: return std::cos(a);
    case OpKind::Tan: return std::tan(a);
    case OpKind::Asin: return std::asin(a);
    case OpKind::Acos: return std::acos(a);
    case OpKind::Atan: return std::atan(a);
    case OpKind::Sinh: return std::sinh(a);
    case OpKind::Cosh: return std::cosh(a);
    case OpKind::Tanh: return std::tanh(a);
    case OpKind::Asinh: return std::asinh(a);
    case OpKind::Acosh: return std::acosh(a);
    case OpKind::Atanh: return std::atanh(a);
    case OpKind::Erf: return std::erf(a);
    case OpKind::Erfc: return std::erfc(a);
    case OpKind::Lgamma: return std::lgamma(a);
    case OpKind::NormalCdf: return std::erfc(-a / std::numbers::sqrt2) / 2;
    default: throw InternalError(cat(name_of(kind), " does not take floats"));
  }
}

int64_t on_integers(OpKind kind, DType type, int64_t a, int64_t b) {
  const auto x = static_cast<uint64_t>(a);
  const auto y = static_cast<uint64_t>(b);
  switch (kind) {
    case OpKind::Neg: return static_cast<int64_t>(-x);
    case OpKind::Abs: return a < 0 ? static_cast<int64_t>(-x) : a;
    case OpKind::Add: return static_cast<int64_t>(x + y);
    case OpKind::Sub: return static_cast<int64_t>(x - y);
    case OpKind::Mul: return static_cast<int64_t>(x * y);
    case OpKind::Min: return std::min(a, b);
    case OpKind::Max: return std::max(a, b);
    case OpKind::Not: return type == DType::Bool ? 1 - a : ~a;
    case OpKind::And: return a & b;
    case OpKind::Or: return a | b;
    case OpKind::Xor: return a ^ b;
    case OpKind::ShiftLeft: return static_cast<int64_t>(x << y);
    case OpKind::ShiftRight: return a >> b;
    case OpKind::TruncDiv:
      if (b == -1) return static_cast<int64_t>(-x);
      return b == 0 ? 0 : a / b;
    case OpKind::TruncRem: return b == 0 || b == -1 ? 0 : a % b;
    default: throw InternalError(cat(name_of(kind), " does not take integers"));
  }
}

Scalar arithmetic(OpKind kind, DType type, Scalar a, Scalar b, Scalar c = {}) {
  if (is_float(type)) return {.real = on_floats(kind, a.real, b.real, c.real)};
  return fitted(type, {.integer = on_integers(kind, type, a.integer, b.integer)});
}

std::partial_ordering order(DType type, Scalar a, Scalar b) {
  if (is_float(type)) return a.real <=> b.real;
  return a.integer <=> b.integer;
}

Scalar converted(DType from, DType to, Scalar a) {
  if (is_float(from) == is_float(to)) return fitted(to, a);
  if (to == DType::F32) return {.real = static_cast<float>(a.integer)};
  if (to == DType::F64) return {.real = static_cast<double>(a.integer)};
  if (to == DType::Bool) return {.integer = a.real != 0};
  return fitted(to, {.integer = static_cast<int64_t>(a.real)});
}

State preferred(bool greatest, DType type, const State& a, const State& b) {
  const bool a_nan = std::isnan(a[0].real);
  if (a_nan != std::isnan(b[0].real)) return a_nan ? a : b;
  const std::partial_ordering by_value = order(type, a[0], b[0]);
  if (by_value > 0 || by_value < 0) return (by_value > 0) == greatest ? a : b;
  return a[1].integer <= b[1].integer ? a : b;
}

template <typename T>
T& element(const void* base, int64_t offset) {
  return static_cast<T*>(const_cast<void*>(base))[offset];
}

}  // namespace

Scalar read_element(DType stored, const void* base, int64_t offset) {
  switch (stored) {
    case DType::Bool:
    case DType::U8: return {.integer = element<uint8_t>(base, offset)};
    case DType::I8: return {.integer = element<int8_t>(base, offset)};
    case DType::I16: return {.integer = element<int16_t>(base, offset)};
    case DType::I32: return {.integer = element<int32_t>(base, offset)};
    case DType::I64: return {.integer = element<int64_t>(base, offset)};
    case DType::F32: return {.real = element<float>(base, offset)};
    case DType::F64: return {.real = element<double>(base, offset)};
    default: return {.real = decode(format_of(stored), element<uint16_t>(base, offset))};
  }
}

void write_element(DType stored, void* base, int64_t offset, Scalar value) {
  switch (stored) {
    case DType::Bool: element<uint8_t>(base, offset) = value.integer != 0; break;
    case DType::U8:
    case DType::I8: element<uint8_t>(base, offset) = value.integer; break;
    case DType::I16: element<uint16_t>(base, offset) = value.integer; break;
    case DType::I32: element<uint32_t>(base, offset) = value.integer; break;
    case DType::I64: element<int64_t>(base, offset) = value.integer; break;
    case DType::F32: element<float>(base, offset) = static_cast<float>(value.real); break;
    case DType::F64: element<double>(base, offset) = value.real; break;
    default: element<uint16_t>(base, offset) = encode(format_of(stored), value.real);
  }
}

Scalar fitted(DType type, Scalar value) {
  alignas(8) std::array<std::byte, 8> memory{};
  write_element(type, memory.data(), 0, value);
  return read_element(type, memory.data(), 0);
}

Scalar compute(const Op& op, DType operand, Scalar a, Scalar b, Scalar c) {
  switch (op.kind) {
    case OpKind::Bits: {
      alignas(8) std::array<std::byte, 8> memory{};
      write_element(operand, memory.data(), 0, a);
      return read_element(op.dtype, memory.data(), 0);
    }
    case OpKind::Cast: return converted(operand, op.dtype, a);
    case OpKind::Round: return fitted(op.stored, a);
    case OpKind::Select: return a.integer != 0 ? b : c;
    case OpKind::Eq: return {.integer = order(operand, a, b) == 0};
    case OpKind::Ne: return {.integer = order(operand, a, b) != 0};
    case OpKind::Lt: return {.integer = order(operand, a, b) < 0};
    case OpKind::Le: return {.integer = order(operand, a, b) <= 0};
    default: return fitted(op.dtype, arithmetic(op.kind, op.dtype, a, b, c));
  }
}

// Philox4x32-10, from Salmon et al., "Parallel random numbers: as easy as 1, 2, 3".
double random_draw(int64_t seed, int64_t stream, int64_t number) {
  const auto low = [](uint64_t x) { return static_cast<uint32_t>(x); };
  const auto high = [](uint64_t x) { return static_cast<uint32_t>(x >> 32); };
  std::array<uint32_t, 4> x{low(number / 4), high(number / 4), low(stream), 0};
  std::array<uint32_t, 2> key{low(seed), high(seed)};
  for (int round = 0; round < 10; ++round) {
    const uint64_t first = uint64_t{0xD2511F53} * x[0];
    const uint64_t second = uint64_t{0xCD9E8D57} * x[2];
    x = {high(second) ^ x[1] ^ key[0], low(second), high(first) ^ x[3] ^ key[1], low(first)};
    key = {key[0] + 0x9E3779B9, key[1] + 0xBB67AE85};
  }
  return std::ldexp(x[number % 4] >> 8, -24);
}

State identity_of(Reducer reducer, DType type) {
  const auto limit = [&](bool highest) -> Scalar {
    if (is_float(type)) return {.real = highest ? kInfinity : -kInfinity};
    return {.integer = highest ? highest_integer(type) : lowest_integer(type)};
  };
  switch (reducer) {
    case Reducer::Product: return {Scalar{1, 1}};
    case Reducer::Max:
    case Reducer::LogAddExp:
    case Reducer::Softmax: return {limit(false)};
    case Reducer::Affine: return {Scalar{}, Scalar{1, 1}};
    case Reducer::Min: return {limit(true)};
    case Reducer::ArgMax: return {limit(false), {.integer = kNoUpperBound}};
    case Reducer::ArgMin: return {limit(true), {.integer = kNoUpperBound}};
    default: return {};
  }
}

State merged(Reducer reducer, DType type, const State& a, const State& b) {
  switch (reducer) {
    case Reducer::Sum:
    case Reducer::Dot: return {arithmetic(OpKind::Add, type, a[0], b[0])};
    case Reducer::Product: return {arithmetic(OpKind::Mul, type, a[0], b[0])};
    case Reducer::Max: return {arithmetic(OpKind::Max, type, a[0], b[0])};
    case Reducer::Min: return {arithmetic(OpKind::Min, type, a[0], b[0])};
    case Reducer::LogAddExp: {
      const double gap = a[0].real == b[0].real ? 0 : std::abs(a[0].real - b[0].real);
      return {Scalar{extreme(true, a[0].real, b[0].real) + std::log1p(std::exp(-gap))}};
    }
    case Reducer::Sorted: throw std::logic_error("a sort merges no states");
    case Reducer::Affine:
      return {Scalar{b[1].real * a[0].real + b[0].real}, Scalar{a[1].real * b[1].real}};
    case Reducer::ArgMax: return preferred(true, type, a, b);
    case Reducer::ArgMin: return preferred(false, type, a, b);
    case Reducer::Welford: {
      const double count = a[2].real + b[2].real;
      if (count == 0) return {};
      const double gap = b[0].real - a[0].real;
      const double share = b[2].real / count;
      return {Scalar{a[0].real + gap * share},
              Scalar{a[1].real + b[1].real + gap * gap * a[2].real * share}, Scalar{count}};
    }
    case Reducer::Softmax: {
      const double peak = extreme(true, a[0].real, b[0].real);
      if (peak == -kInfinity) return {Scalar{peak}};
      return {Scalar{peak}, Scalar{a[1].real * std::exp(a[0].real - peak) +
                                   b[1].real * std::exp(b[0].real - peak)}};
    }
  }
  return {};
}

}  // namespace ferrite::testing
