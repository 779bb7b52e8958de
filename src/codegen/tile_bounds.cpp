#include "codegen/tile_bounds.h"

#include <bit>

#include "sym/bounds.h"
#include "sym/polynomial.h"

namespace ferrite {

TileBounds::TileBounds(Body& body, std::vector<uint64_t> varying, std::map<int, int> sides,
                       Lines lines)
    : body_(body),
      varying_(std::move(varying)),
      sides_(std::move(sides)),
      lines_(lines),
      no_(body_.integer(DType::Bool, 0)),
      yes_(body_.integer(DType::Bool, 1)) {
  for (const auto& [axis, side] : sides_) within_tile_ |= uint64_t{1} << axis;
}

TileBounds::Bounds TileBounds::of_condition(OpId id) {
  const std::optional<Bounds> found = of(id);
  has_guessed_ |= !found;
  return found.value_or(Bounds{no_, yes_, no_});
}

TileBounds::Bounds TileBounds::negated(const Bounds& x) {
  return {inverse(x.high), inverse(x.low), no_};
}

TileBounds::Bounds TileBounds::conjunction(const Bounds& x, const Bounds& y) {
  return {body_.both(x.low, y.low), body_.both(x.high, y.high), no_};
}

OpId TileBounds::either(OpId a, OpId b) {
  if (a == no_ || b == yes_) return b;
  return b == no_ || a == yes_ ? a : body_.apply(OpKind::Or, a, b);
}

std::optional<TileBounds::Bounds> TileBounds::of(OpId id) {
  if ((varying_[id] & within_tile_) == 0) return Bounds{id, id, no_};
  if (!known_.contains(id)) {
    std::optional<Bounds> found = of_line(id);
    if (!found) found = find(Op(body_[id]));
    known_[id] = found;
  }
  return known_[id];
}

std::optional<TileBounds::Bounds> TileBounds::of_line(OpId id) {
  const DType type = body_[id].dtype;
  if (lines_ != Lines::ByReduction || is_float(type) ||
      !std::has_single_bit(varying_[id] & within_tile_)) {
    return std::nullopt;
  }
  const auto extreme = [&](Reducer reducer) {
    return body_.add({.kind = OpKind::Reduce,
                      .dtype = type,
                      .args = {id, kNoOp, kNoOp},
                      .ref = static_cast<int>(reducer)});
  };
  return Bounds{extreme(Reducer::Min), extreme(Reducer::Max), no_};
}

std::optional<TileBounds::Bounds> TileBounds::find(const Op& op) {
  const auto [a, b, c] = op.args;
  if (op.kind == OpKind::Index || op.kind == OpKind::Inside) return of_index(op);
  if (op.dtype == DType::Bool && a != kNoOp && body_[a].dtype == DType::Bool) return of_logic(op);
  const bool widens = op.kind == OpKind::Cast && op.dtype == DType::I64;
  if (!(op.is_arithmetic() || widens) ||
      (body_[a].dtype != DType::I64 && body_[a].dtype != DType::I32)) {
    return std::nullopt;
  }
  const std::optional<Bounds> x = of(a), y = b == kNoOp ? x : of(b);
  if (!x || !y) return std::nullopt;
  switch (op.kind) {
    case OpKind::Cast:
      return Bounds{body_.cast(x->low, op.dtype), body_.cast(x->high, op.dtype), x->wraps};
    case OpKind::Add: return between(op.kind, {x->low, y->low}, {x->high, y->high}, *x, *y);
    case OpKind::Sub: return between(op.kind, {x->low, y->high}, {x->high, y->low}, *x, *y);
    case OpKind::Neg: return opposite(*x);
    case OpKind::Abs: return magnitude(*x);
    case OpKind::Lt:
    case OpKind::Le: return compared(op.kind, *x, *y);
    case OpKind::Eq: return equal(*x, *y);
    case OpKind::Ne: return negated(equal(*x, *y));
    default: return std::nullopt;
  }
}

std::optional<TileBounds::Bounds> TileBounds::of_index(Op op) {
  Expr low = op.index[0], high = low;
  if (low.mentions().loaded) return std::nullopt;
  for (const auto& [axis, side] : sides_) {
    const std::optional<Expr> stride = stride_of(op.index[0], axis);
    const bool rises = stride && is_nonnegative(*stride);
    if (!rises && !(stride && is_nonnegative(-*stride))) return std::nullopt;
    low = substitute_axis(low, axis, rises ? 0 : side - 1);
    high = substitute_axis(high, axis, rises ? side - 1 : 0);
  }
  const auto at = [&](const Expr& index) {
    op.index = {index};
    return body_.cast(body_.add(op), op.dtype);
  };
  const OpId least = at(low), most = at(high);
  // An i32 holds only the low bits of its index.
  return op.dtype == DType::I32 ? checked(least, most, no_) : Bounds{least, most, no_};
}

std::optional<TileBounds::Bounds> TileBounds::of_logic(const Op& op) {
  const auto side = [&](int number) { return of_condition(op.args[number]); };
  switch (op.kind) {
    case OpKind::Not: return negated(side(0));
    case OpKind::Min:
    case OpKind::And: return conjunction(side(0), side(1));
    case OpKind::Select: {
      const Bounds holds = side(0), x = conjunction(holds, side(1)),
                   y = conjunction(negated(holds), side(2));
      return Bounds{either(x.low, y.low), either(x.high, y.high), no_};
    }
    case OpKind::Max:
    case OpKind::Or: {
      const Bounds x = side(0), y = side(1);
      return Bounds{either(x.low, y.low), either(x.high, y.high), no_};
    }
    default: return std::nullopt;
  }
}

TileBounds::Bounds TileBounds::checked(OpId low, OpId high, OpId wrapped) {
  return {low, high, either(wrapped, body_.apply(OpKind::Lt, high, low))};
}

TileBounds::Bounds TileBounds::between(OpKind kind, std::array<OpId, 2> low,
                                       std::array<OpId, 2> high, const Bounds& x, const Bounds& y) {
  return checked(body_.apply(kind, low[0], low[1]), body_.apply(kind, high[0], high[1]),
                 either(x.wraps, y.wraps));
}

TileBounds::Bounds TileBounds::opposite(const Bounds& x) {
  return checked(body_.apply(OpKind::Neg, x.high), body_.apply(OpKind::Neg, x.low), x.wraps);
}

TileBounds::Bounds TileBounds::magnitude(const Bounds& x) {
  const Bounds y = opposite(x);
  const OpId low = body_.apply(OpKind::Max, x.low, y.low);
  return checked(body_.apply(OpKind::Max, low, body_.integer(body_[low].dtype, 0)),
                 body_.apply(OpKind::Max, x.high, y.high), y.wraps);
}

TileBounds::Bounds TileBounds::compared(OpKind kind, const Bounds& x, const Bounds& y) {
  const OpId wraps = either(x.wraps, y.wraps);
  return {body_.both(body_.apply(kind, x.high, y.low), inverse(wraps)),
          either(body_.apply(kind, x.low, y.high), wraps), no_};
}

TileBounds::Bounds TileBounds::equal(const Bounds& x, const Bounds& y) {
  return conjunction(compared(OpKind::Le, x, y), compared(OpKind::Le, y, x));
}

}  // namespace ferrite
