// Sums, products, quotients, powers and the functions of the math library.
#include <cmath>

#include "lower/ops/pointwise.h"

namespace ferrite {
namespace {

constexpr int64_t kLargestUnrolledPower = 64;  // of an integer
constexpr double kLargestMultipliedPower = 7;  // of a float

Scalar scaled_sum(const Operands& x, std::string_view base, std::string_view scaled, bool negate) {
  const Argument& alpha = x.builder.node()["alpha"];
  if (alpha.is_none() || alpha == Argument{Expr(1)}) {
    return negate ? x[base] - x[scaled] : x[base] + x[scaled];
  }
  return fma(x[scaled], negate ? -x["alpha"] : x["alpha"], x[base]);
}

Scalar true_quotient(Scalar a, Scalar b) {
  if (b.op().kind != OpKind::Constant) return a / b;
  const double divisor = b.op().real;
  int exponent = 0;
  const bool exact = std::abs(std::frexp(divisor, &exponent)) == 0.5;
  const bool in_range = std::isnormal(static_cast<float>(1 / divisor));
  return in_range && (exact || a.formulas().relaxed) ? a * (1 / divisor) : a / b;
}

Scalar checked_divisor(const Operands& x) {
  if (x.dtype == DType::Bool) throw Unsupported("it divides booleans");
  return x.point.checked_divisor(x["other"]);
}

// The remainder that has the dividend's sign.
Scalar truncated_remainder(const Operands& x) {
  if (is_float(x.dtype)) return apply(OpKind::Fmod, x.exactly("self"), x.exactly("other"));
  return apply(OpKind::TruncRem, x["self"], checked_divisor(x));
}

Scalar floor_is_below_truncation(Scalar remainder, Scalar divisor) {
  return differ(remainder, 0) & differ(remainder < 0, divisor < 0);
}

Scalar floored_quotient(const Operands& x) {
  x.point.be_strict();
  const Scalar a = x.exactly("self");
  const Scalar b = x["other"];
  if (!is_float(x.dtype)) {
    const Scalar down = floor_is_below_truncation(truncated_remainder(x), b);
    return apply(OpKind::TruncDiv, a, checked_divisor(x)) - down.to(x.dtype);
  }
  // Python's rule: floor(a / b) can be one too many, since the quotient is rounded first.
  const Scalar remainder = apply(OpKind::Fmod, a, b);
  const Scalar nearly = (a - remainder) / b - floor_is_below_truncation(remainder, b).to(x.dtype);
  const Scalar whole = floor(nearly) + (nearly - floor(nearly) > 0.5).to(x.dtype);
  const Scalar zero = apply(OpKind::CopySign, a.like(0), a / b);
  return where(equal(b, 0), a / b, where(equal(nearly, 0), zero, whole));
}

bool is_number(Builder& b, std::string_view name) {
  return !b.is_tensor(name) || (b.tensor(name).rank() == 0 && b.tensor(name).device.is_host());
}

// On CUDA, eager multiplies by a number's reciprocal. A `floor` or a comparison can tell.
bool multiplies_by_reciprocal(const Operands& x) {
  return x.builder.device().type == "cuda" && is_number(x.builder, "other");
}

Scalar reciprocal_of_number(const Operands& x, DType type) {
  const Scalar divisor = x.point("other", type);
  const bool is_known = divisor.op().kind == OpKind::Constant;
  return (is_known ? divisor.like(1 / divisor.op().real) : 1 / divisor).to(x.dtype);
}

Scalar quotient(const Operands& x) {
  const std::string mode = x.builder.text("rounding_mode");
  if (mode.empty()) {
    return multiplies_by_reciprocal(x) ? x["self"] * reciprocal_of_number(x, DType::F64)
                                       : true_quotient(x["self"], x["other"]);
  }
  if (mode == "floor") return floored_quotient(x);
  if (!is_float(x.dtype)) return apply(OpKind::TruncDiv, x["self"], checked_divisor(x));
  x.point.be_strict();
  // Eager rounds the quotient to a half type first, unless it divides by a number.
  const Scalar exact = multiplies_by_reciprocal(x)
                           ? x.exactly("self") * reciprocal_of_number(x, x.dtype)
                           : x.exactly("self") / x["other"];
  return apply(OpKind::Trunc, is_number(x.builder, "other") ? exact : exact.rounded_to(x.dtype));
}

Scalar floored_remainder(const Operands& x) {
  const Scalar remainder = truncated_remainder(x);
  const Scalar divisor = x.exactly("other");
  return where(floor_is_below_truncation(remainder, divisor), remainder + divisor, remainder);
}

Scalar whole_power(Scalar base, int64_t exponent) {
  if (exponent <= 1) return exponent == 1 ? base : base.like(1);
  const Scalar root = whole_power(base, exponent / 2);
  return exponent % 2 == 0 ? root * root : root * root * base;
}

// Takes the same short cuts as eager, which differ from pow() at -0 and -inf.
Scalar power(const Operands& x) {
  const Scalar base = x["self"];
  if (!is_float(x.dtype)) {
    const int64_t exponent = x.builder.integer("exponent");
    if (exponent < 0 || exponent > kLargestUnrolledPower) throw Unsupported("the power is too far");
    return whole_power(base, exponent);
  }
  const Scalar exponent = x["exponent"];
  if (exponent.op().kind == OpKind::Constant) {
    const double n = exponent.op().real;
    if (n == 0 || n == 1 || n == 2 || n == 3) return whole_power(base, static_cast<int64_t>(n));
    if (n == -1 || n == -2) return 1 / whole_power(base, static_cast<int64_t>(-n));
    if (n == 0.5) return sqrt(base);
    if (n == -0.5) return rsqrt(base);
    // As in the laws of forces. These are within a few roundings, and far quicker.
    if (x.dtype != DType::F64 && n == std::floor(n) && std::abs(n) <= kLargestMultipliedPower) {
      const Scalar product = whole_power(base, static_cast<int64_t>(std::abs(n)));
      return n > 0 ? product : 1 / product;
    }
    if (std::abs(n) == 1.5) {
      const Scalar size = abs(base), product = size * sqrt(where(is_infinite(base), size, base));
      return n > 0 ? abs(product) : 1 / abs(product);
    }
  }
  return apply(OpKind::Pow, base, exponent);
}

Scalar sign(const Operands& x) {
  const Scalar value = x["self"];
  if (x.dtype == DType::Bool) return value;
  return (value > 0).to(x.dtype) - (value < 0).to(x.dtype);
}

void cross_product(Builder& b) {
  const Tensor x = b.tensor("self"), y = b.tensor("other");
  const TensorType& type = b.result_type();
  const int dim = b.dim("dim", type.rank());
  for (const Tensor& operand : {x, y}) {
    if (operand.dtype != type.dtype || operand.rank() != type.rank() || type.dtype == DType::Bool ||
        operand.sizes[dim] != 3) {
      throw Unsupported("it takes vectors of three numbers of one type");
    }
    b.require_broadcast(operand, type.sizes);
  }
  b.define([&](Point& p) {
    const auto at = [&](const Tensor& operand, int ahead) {
      return p.moved_to(p.with(dim, mod(p[dim] + ahead, 3)), type.sizes)(operand);
    };
    return at(x, 1) * at(y, 2) - at(x, 2) * at(y, 1);
  });
}

// Exact at both ends.
Scalar lerp(const Operands& x) {
  const Scalar weight = x["weight"];
  const Scalar near_start = abs(weight) < 0.5;
  return fma(x["end"] - x["self"], where(near_start, weight, weight - 1),
             where(near_start, x["self"], x["end"]));
}

Lowering function_of(OpKind kind, const char* second = nullptr) {
  return [kind, second](Builder& b) {
    const DType dtype = b.result_type().dtype;
    b.define([&](Point& p) {
      const Scalar x = p("self", dtype);
      if (!is_float(dtype) && kind >= OpKind::Floor) return x;
      return apply(kind, x, second != nullptr ? p(second, dtype) : Scalar());
    });
  };
}

void add_functions(Registry& r) {
  using enum OpKind;
  const std::initializer_list<std::pair<const char*, OpKind>> smooth{
      {"neg", Neg},      {"abs", Abs},     {"sqrt", Sqrt},   {"rsqrt", Rsqrt}, {"exp", Exp},
      {"exp2", Exp2},    {"expm1", Expm1}, {"log", Log},     {"log2", Log2},   {"log10", Log10},
      {"log1p", Log1p},  {"sin", Sin},     {"cos", Cos},     {"tan", Tan},     {"asin", Asin},
      {"acos", Acos},    {"atan", Atan},   {"sinh", Sinh},   {"cosh", Cosh},   {"tanh", Tanh},
      {"asinh", Asinh},  {"acosh", Acosh}, {"atanh", Atanh}, {"erf", Erf},     {"erfc", Erfc},
      {"lgamma", Lgamma}};
  for (const auto& [name, kind] : smooth) r.add(name, function_of(kind));
  r.add("atan2", function_of(Atan2, "other"));
  r.add("hypot", function_of(Hypot, "other"));
  r.add("copysign.Tensor copysign.Scalar", function_of(CopySign, "other"));
  r.add("mul.Tensor mul.Scalar", function_of(Mul, "other"));
  r.add_discontinuous("floor", function_of(Floor));
  r.add_discontinuous("ceil", function_of(Ceil));
  r.add_discontinuous("trunc", function_of(Trunc));
  r.add_discontinuous("round", function_of(Rint));
}

}  // namespace

void add_arithmetic(Registry& r) {
  add_functions(r);
  r.add("add.Tensor add.Scalar",
        pointwise([](const Operands& x) { return scaled_sum(x, "self", "other", false); }));
  r.add("sub.Tensor sub.Scalar",
        pointwise([](const Operands& x) { return scaled_sum(x, "self", "other", true); }));
  r.add("rsub.Tensor rsub.Scalar",
        pointwise([](const Operands& x) { return scaled_sum(x, "other", "self", true); }));
  r.add("div.Tensor div.Scalar true_divide.Tensor", pointwise(quotient));
  r.add_discontinuous("div.Tensor_mode div.Scalar_mode", pointwise(quotient));
  r.add_discontinuous("floor_divide floor_divide.Scalar", pointwise(floored_quotient));
  r.add_discontinuous("remainder.Tensor remainder.Scalar remainder.Scalar_Tensor",
                      pointwise(floored_remainder));
  r.add_discontinuous("fmod.Tensor fmod.Scalar", pointwise(truncated_remainder));
  r.add("reciprocal", pointwise([](const Operands& x) { return 1 / x["self"]; }));
  r.add("pow.Tensor_Scalar pow.Scalar", pointwise(power));
  // A negative base has a power only where the exponent is whole.
  r.add_discontinuous("pow.Tensor_Tensor", pointwise(power));
  r.add_discontinuous("sign sgn", pointwise(sign));
  r.add("linalg_cross", cross_product);
  r.add("lerp.Scalar lerp.Tensor", pointwise(lerp));
  r.add("addcmul", pointwise([](const Operands& x) {
          return fma(x["tensor1"] * x["value"], x["tensor2"], x["self"]);
        }));
  r.add("addcdiv", pointwise([](const Operands& x) {
          return fma(x["tensor1"] / x["tensor2"], x["value"], x["self"]);
        }));
}

}  // namespace ferrite
