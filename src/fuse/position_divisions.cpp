#include "fuse/position_divisions.h"

#include "sym/bounds.h"

namespace ferrite {
namespace {

// An i64 that is a sum of indices and small constants, so that it cannot wrap.
std::optional<Expr> position_at(const Body& body, OpId id) {
  constexpr int64_t kSmall = int64_t{1} << 31;
  const Op& op = body[id];
  if (op.dtype != DType::I64) return std::nullopt;
  if (op.kind == OpKind::Index && !op.index[0].mentions().loaded) return op.index[0];
  if (op.kind == OpKind::Constant && op.integer > -kSmall && op.integer < kSmall) return op.integer;
  if (op.kind != OpKind::Add && op.kind != OpKind::Sub) return std::nullopt;
  const std::optional<Expr> left = position_at(body, op.args[0]);
  const std::optional<Expr> right = left ? position_at(body, op.args[1]) : std::nullopt;
  if (!left || !right) return std::nullopt;
  return op.kind == OpKind::Add ? *left + *right : *left - *right;
}

// Also the test of the remainder's sign, by which a division rounds down. kNoOp for any other.
OpId as_index(const Op& op, Body& body) {
  if (op.kind != OpKind::TruncDiv && op.kind != OpKind::TruncRem && op.kind != OpKind::Lt)
    return kNoOp;
  const std::optional<Expr> left = position_at(body, op.args[0]),
                            right = position_at(body, op.args[1]);
  if (!left || !right || !right->is_constant() || !is_nonnegative(*left)) return kNoOp;
  if (op.kind == OpKind::Lt) return *right == 0 ? body.integer(DType::Bool, 0) : kNoOp;
  if (right->constant() < 1) return kNoOp;
  const Expr index = op.kind == OpKind::TruncDiv ? floor_div(*left, *right) : mod(*left, *right);
  return body.add({.kind = OpKind::Index, .dtype = DType::I64, .index = {index}});
}

}  // namespace

LoopNest with_position_divisions_as_indices(const LoopNest& nest) {
  return pruned(rewritten(nest, [](Op op, Body& body) {
    const OpId known = as_index(op, body);
    return known != kNoOp ? known : body.add(std::move(op));
  }));
}

}  // namespace ferrite
