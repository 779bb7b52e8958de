#include "lower/scalar.h"

#include <cmath>

#include "lower/builder.h"

namespace ferrite {
namespace {

bool can_relax(OpKind kind) {
  return kind == OpKind::Div || kind == OpKind::Exp || kind == OpKind::Tanh ||
         kind == OpKind::Rsqrt || kind == OpKind::NormalCdf;
}

}  // namespace

Scalar Scalar::like(double value) const {
  return {*formulas_, formulas_->body.constant(dtype(), value)};
}

Scalar Scalar::to(DType type) const {
  return {*formulas_, formulas_->body.cast(id_, computed(type))};
}

Scalar Scalar::rounded_to(DType type) const {
  const Scalar value = to(type);
  if (!is_half(type)) return value;
  const Op round{.kind = OpKind::Round, .args = {value.id(), kNoOp, kNoOp}, .stored = type};
  return {*formulas_, formulas_->body.add(round)};
}

Scalar Scalar::reinterpreted(DType type) const {
  const Op bits{.kind = OpKind::Bits, .dtype = type, .args = {id_, kNoOp, kNoOp}};
  return {*formulas_, formulas_->body.add(bits)};
}

Scalar apply(OpKind kind, Scalar a, Scalar b, Scalar c) {
  Formulas& formulas = a.formulas();
  if (a.dtype() == DType::Bool && kind == OpKind::Add) kind = OpKind::Or;
  if (a.dtype() == DType::Bool && kind == OpKind::Mul) kind = OpKind::And;
  if (kind >= OpKind::Div && !is_float(a.dtype())) {
    throw Unsupported("its operands are not floating-point");
  }
  if (formulas.relaxed && a.dtype() == DType::F32 && can_relax(kind)) {
    return {formulas,
            formulas.body.add({.kind = kind, .args = {a.id(), b.id(), kNoOp}, .relaxed = true})};
  }
  return {formulas, formulas.body.apply(kind, a.id(), b.id(), c.id())};
}

Scalar operator&(Scalar a, Scalar b) {
  if (a.id() == kNoOp) return b;
  return b.id() == kNoOp ? a : apply(OpKind::And, a, b);
}

Scalar is_infinite(Scalar x) { return equal(abs(x), HUGE_VAL); }

Scalar fma(Scalar a, Scalar b, Scalar c) {
  const bool by_one = b.op().kind == OpKind::Constant && b.op().real == 1;
  return is_float(a.dtype()) && !by_one ? apply(OpKind::Fma, a, b, c) : a * b + c;
}

Scalar lowest_like(Scalar x) {
  if (is_float(x.dtype())) return x.like(-HUGE_VAL);
  return {x.formulas(), x.formulas().body.integer(x.dtype(), lowest_integer(x.dtype()))};
}

Scalar highest_like(Scalar x) {
  if (is_float(x.dtype())) return x.like(HUGE_VAL);
  return {x.formulas(), x.formulas().body.integer(x.dtype(), highest_integer(x.dtype()))};
}

}  // namespace ferrite
