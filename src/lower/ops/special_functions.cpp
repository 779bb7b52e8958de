// Functions that no target has, spelled in those that all do.
#include <cmath>

#include "lower/ops/pointwise.h"

namespace ferrite {
namespace {

constexpr int kDoubleDigits = 52, kDoubleBias = 1023;

// These are exact enough only for an f32, or go through a wider type.
Scalar single_operand(const Builder& b, Point& p) {
  const DType dtype = b.wants(0) ? b.result_type().dtype : b.tensor("self").dtype;
  if (computed(dtype) != DType::F32) throw Unsupported("it is generated only for 32 bits or fewer");
  p.be_strict();
  return p("self", dtype);
}

// The highest power comes first.
Scalar polynomial_at(Scalar x, std::initializer_list<double> coefficients) {
  Scalar sum;
  for (const double coefficient : coefficients)
    sum = sum.id() == kNoOp ? x.like(coefficient) : fma(sum, x, x.like(coefficient));
  return sum;
}

// M. Giles, "Approximating the erfinv function", GPU Computing Gems, 2011.
Scalar inverse_error_function(const Operands& operands) {
  const Scalar x = single_operand(operands.builder, operands.point);
  const Scalar w = -log((1 - x) * (1 + x));
  const Scalar centre = polynomial_at(
      w - 2.5, {2.81022636e-08, 3.43273939e-07, -3.5233877e-06, -4.39150654e-06, 0.00021858087,
                -0.00125372503, -0.00417768164, 0.246640727, 1.50140941});
  const Scalar tail = polynomial_at(
      sqrt(w) - 3, {-0.000200214257, 0.000100950558, 0.00134934322, -0.00367342844, 0.00573950773,
                    -0.0076224613, 0.00943887047, 1.00167406, 2.83297682});
  return x * where(equal(abs(x), 1), INFINITY, where(w < 5, centre, tail));
}

// By reflection, then six steps of the recurrence, which pair off, and then the asymptotic series.
Scalar digamma(const Operands& operands) {
  const Scalar x = single_operand(operands.builder, operands.point);
  const Scalar z = where(x < 0, 1 - x, x), u = z * (z + 5);
  const Scalar is_small = z < 6;
  const Scalar steps = (2 * z + 5) * (1 / u + (2 * u + 10) / ((u + 4) * (u + 6)));
  const Scalar y = where(is_small, z + 6, z), r = 1 / y;
  const Scalar series = r * r * polynomial_at(r * r, {1.0 / 240, -1.0 / 252, 1.0 / 120, -1.0 / 12});
  const Scalar value = log(y) - 0.5 * r + series - where(is_small, steps, 0);
  const Scalar part = x - apply(OpKind::Rint, x);
  // The series of pi * cot(pi * p), less the poles at 0 and at either side, converges quickly.
  const Scalar square = part * part;
  const Scalar rest = polynomial_at(square, {2.46086553e-4, 9.94575128e-4, 4.07735620e-3,
                                             1.73430620e-2, 8.23232337e-2, 6.44934067e-1});
  const Scalar pole = 1 / part - 2 * part * (1 / (1 - square) + rest);
  return where(x < 0, where(equal(part, 0), NAN, value - pole), value);
}

void sign_bit(Builder& b) {
  const Tensor x = b.tensor("self");
  b.define([&](Point& p) {
    if (!is_float(x.dtype)) return x.dtype == DType::Bool ? p.constant(DType::Bool, 0) : p(x) < 0;
    return p(x).reinterpreted(x.dtype == DType::F64 ? DType::I64 : DType::I32) < 0;
  });
}

Scalar power_of_two(Scalar exponent) {
  return ((exponent + kDoubleBias) << kDoubleDigits).reinterpreted(DType::F64);
}

// The product is exact in a double, so it is rounded once.
Scalar load_exponent(const Operands& operands) {
  constexpr int kFarthest = 400;  // beyond which every f32 gives 0 or an infinity
  const Builder& b = operands.builder;
  if (!is_integer(b.tensor("other").dtype) || !is_float(b.tensor("self").dtype))
    throw Unsupported("it takes floats, and exponents that are integers");
  const Scalar x = single_operand(b, operands.point), given = operands.point("other", DType::I64);
  return x.to(DType::F64) *
         power_of_two(minimum(maximum(given, given.like(-kFarthest)), given.like(kFarthest)));
}

// As a double, no f32 is subnormal.
void fraction_and_exponent(Builder& b) {
  const auto exponent = [&](Point& p) {
    const Scalar x = single_operand(b, p);
    const Scalar field = abs(x).to(DType::F64).reinterpreted(DType::I64) >> kDoubleDigits;
    return where((abs(x) > 0) & (abs(x) < INFINITY), field - (kDoubleBias - 1), 0);
  };
  b.define(0, [&](Point& p) {
    return single_operand(b, p).to(DType::F64) * power_of_two(-exponent(p));
  });
  b.define(1, exponent);
}

}  // namespace

void add_special_functions(Registry& r) {
  r.add_discontinuous("erfinv", pointwise(inverse_error_function));
  r.add_discontinuous("digamma", pointwise(digamma));
  r.add_discontinuous("signbit", sign_bit);
  r.add("ldexp.Tensor", pointwise(load_exponent));
  r.add_discontinuous("frexp.Tensor", fraction_and_exponent);
}

}  // namespace ferrite
