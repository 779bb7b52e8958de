#include "testing/builder.h"

namespace ferrite::testing {

Value apply(OpKind kind, Value a, Value b, Value c) {
  return {a.body, a.body->apply(kind, a.id, b.id, c.id)};
}

Builder::Builder(std::vector<Expr> outer, const std::vector<Expr>& inner) {
  nest_.outer_rank = static_cast<int>(outer.size());
  nest_.extents = std::move(outer);
  nest_.extents.insert(nest_.extents.end(), inner.begin(), inner.end());
}

Expr Builder::point() const { return linearize(nest_.axes(), nest_.extents); }

Expr Builder::row() const { return linearize(nest_.axes(), nest_.outer()); }

Expr Builder::column() const {
  return linearize(make_axes(nest_.inner(), nest_.outer_rank), nest_.inner());
}

Value Builder::access(OpKind kind, DType stored, const Expr& offset, Value value, Access access) {
  return add({.kind = kind,
              .dtype = computed(stored),
              .args = {value.id, kNoOp, kNoOp},
              .mask = access.mask.id,
              .index = {offset},
              .ref = access.buffer < 0 ? buffers_++ : access.buffer,
              .stored = stored});
}

Value Builder::load(DType stored, const Expr& offset, Access how) {
  return access(OpKind::Load, stored, offset, {}, how);
}

void Builder::store(DType stored, const Expr& offset, Value value, Access how) {
  access(OpKind::Store, stored, offset, value.to(computed(stored)), how);
}

void Builder::atomic_add(const Expr& offset, Value value) {
  access(OpKind::AtomicAdd, value.dtype(), offset, value, {});
}

Value Builder::index(const Expr& expr) {
  return add({.kind = OpKind::Index, .dtype = DType::I64, .index = {expr}});
}

Value Builder::inside(const Expr& expr) {
  return add({.kind = OpKind::Inside, .dtype = DType::Bool, .index = {expr}});
}

Value Builder::rounded(Value value, DType half) {
  return add({.kind = OpKind::Round, .args = {value.id, kNoOp, kNoOp}, .stored = half});
}

Value Builder::random(Value seed, int stream, const Expr& number) {
  return add({.kind = OpKind::Random,
              .args = {seed.id, kNoOp, kNoOp},
              .index = {number},
              .integer = stream});
}

Expr Builder::checked(Value index, const Expr& bound) {
  const Value check = add({.kind = OpKind::CheckIndex,
                           .dtype = DType::I64,
                           .args = {index.to(DType::I64).id, kNoOp, kNoOp},
                           .index = {bound}});
  return Expr::loaded(check.id, bound);
}

Value Builder::reduce(Reducer reducer, Value a, Value b, Value c) {
  return add({.kind = OpKind::Reduce,
              .dtype = a.dtype(),
              .args = {a.id, b.id, c.id},
              .ref = static_cast<int>(reducer)});
}

Value Builder::part(Value reduction, int component, DType type) {
  return add({.kind = OpKind::Part,
              .dtype = type,
              .args = {reduction.id, kNoOp, kNoOp},
              .ref = component});
}

Value Builder::scan(Reducer reducer, Value value) {
  return add({.kind = OpKind::Scan,
              .dtype = value.dtype(),
              .args = {value.id, kNoOp, kNoOp},
              .ref = static_cast<int>(reducer)});
}

Value Builder::column_sum(Value value) {
  return add({.kind = OpKind::ColumnSum, .dtype = value.dtype(), .args = {value.id, kNoOp, kNoOp}});
}

Value Builder::mean(Value value) {
  return reduce(Reducer::Sum, value) / index(product(nest_.inner())).to(value.dtype());
}

}  // namespace ferrite::testing
