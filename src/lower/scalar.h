#pragma once

#include "ir/body.h"

// Arithmetic notation for building loop bodies.
namespace ferrite {

// A body under construction.
struct Formulas {
  Body body{};
  bool relaxed = false;  // see Op::relaxed
};

// One value in a body. A default one stands for "no mask".
class Scalar {
 public:
  Scalar() = default;
  Scalar(Formulas& formulas, OpId id) : formulas_(&formulas), id_(id) {}

  OpId id() const { return id_; }
  DType dtype() const { return op().dtype; }
  const Op& op() const { return formulas_->body[id_]; }
  Formulas& formulas() const { return *formulas_; }

  // A constant of the same type.
  Scalar like(double value) const;
  // This value, converted to the type that `type` is computed in.
  Scalar to(DType type) const;
  // This value, converted and rounded as storing it in `type` would.
  Scalar rounded_to(DType type) const;
  // The same bits as the integer or float type of the same width.
  Scalar reinterpreted(DType type) const;

 private:
  Formulas* formulas_ = nullptr;
  OpId id_ = kNoOp;
};

Scalar apply(OpKind kind, Scalar a, Scalar b = {}, Scalar c = {});

#define FERRITE_OPERATOR(symbol, kind, first, second)                                              \
  inline Scalar operator symbol(Scalar a, Scalar b) { return apply(OpKind::kind, first, second); } \
  inline Scalar operator symbol(Scalar a, double b) { return a symbol a.like(b); }                 \
  inline Scalar operator symbol(double a, Scalar b) { return b.like(a) symbol b; }
FERRITE_OPERATOR(+, Add, a, b)
FERRITE_OPERATOR(-, Sub, a, b)
FERRITE_OPERATOR(*, Mul, a, b)
FERRITE_OPERATOR(/, Div, a, b)
FERRITE_OPERATOR(<, Lt, a, b)
FERRITE_OPERATOR(<=, Le, a, b)
FERRITE_OPERATOR(>, Lt, b, a)
FERRITE_OPERATOR(>=, Le, b, a)
#undef FERRITE_OPERATOR

inline Scalar operator-(Scalar a) { return apply(OpKind::Neg, a); }
inline Scalar operator~(Scalar a) { return apply(OpKind::Not, a); }
inline Scalar operator|(Scalar a, Scalar b) { return apply(OpKind::Or, a, b); }
inline Scalar operator^(Scalar a, Scalar b) { return apply(OpKind::Xor, a, b); }
inline Scalar operator<<(Scalar a, int bits) { return apply(OpKind::ShiftLeft, a, a.like(bits)); }
inline Scalar operator>>(Scalar a, int bits) { return apply(OpKind::ShiftRight, a, a.like(bits)); }
// The conjunction of two masks, either of which may be "no mask".
Scalar operator&(Scalar a, Scalar b);

inline Scalar equal(Scalar a, Scalar b) { return apply(OpKind::Eq, a, b); }
inline Scalar equal(Scalar a, double b) { return equal(a, a.like(b)); }
inline Scalar differ(Scalar a, Scalar b) { return apply(OpKind::Ne, a, b); }
inline Scalar differ(Scalar a, double b) { return differ(a, a.like(b)); }
inline Scalar is_nan(Scalar x) { return differ(x, x); }
Scalar is_infinite(Scalar x);

inline Scalar where(Scalar test, Scalar a, Scalar b) { return apply(OpKind::Select, test, a, b); }
inline Scalar where(Scalar test, Scalar a, double b) { return where(test, a, a.like(b)); }
inline Scalar where(Scalar test, double a, Scalar b) { return where(test, b.like(a), b); }

inline Scalar minimum(Scalar a, Scalar b) { return apply(OpKind::Min, a, b); }
inline Scalar maximum(Scalar a, Scalar b) { return apply(OpKind::Max, a, b); }
inline Scalar abs(Scalar x) { return apply(OpKind::Abs, x); }
inline Scalar exp(Scalar x) { return apply(OpKind::Exp, x); }
inline Scalar log(Scalar x) { return apply(OpKind::Log, x); }
inline Scalar sqrt(Scalar x) { return apply(OpKind::Sqrt, x); }
inline Scalar rsqrt(Scalar x) { return apply(OpKind::Rsqrt, x); }
inline Scalar tanh(Scalar x) { return apply(OpKind::Tanh, x); }
inline Scalar floor(Scalar x) { return apply(OpKind::Floor, x); }

// a * b + c, rounded once.
Scalar fma(Scalar a, Scalar b, Scalar c);

// The least value of the type: -inf for floats.
Scalar lowest_like(Scalar x);
Scalar highest_like(Scalar x);

}  // namespace ferrite
