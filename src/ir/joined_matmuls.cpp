#include "ir/joined_matmuls.h"

#include <algorithm>
#include <set>
#include <utility>

#include "ir/contraction.h"

namespace ferrite {
namespace {

constexpr int kJoinedAxis = 2;

// The load that gives all of the matmul's activations, if it needs nothing else.
const Op* sole_activation(const LoopNest& nest) {
  const std::optional<Contraction> matmul = Contraction::of(nest);
  if (!matmul || matmul->activations.size() != 1 || nest.rank() != kJoinedAxis + 2 ||
      !nest.extents[kJoinedAxis].is_constant() || nest.body.has(OpKind::SumOverRows)) {
    return nullptr;
  }
  OpId id = matmul->activations[0];
  if (nest.body[id].kind == OpKind::Cast) id = nest.body[id].args[0];
  const Op& load = nest.body[id];
  return load.kind == OpKind::Load && load.inputs().empty() ? &load : nullptr;
}

// The columns at which the weights' masks end.
std::set<int64_t> ends_of_weights(const LoopNest& nest) {
  const std::optional<Contraction> matmul = Contraction::of(nest);
  if (!matmul || nest.rank() != kJoinedAxis + 2 || !nest.extents[kJoinedAxis].is_constant())
    return {};
  const std::vector<bool> needed = needed_by(nest.body, matmul->weights);
  std::set<int64_t> ends;
  for (OpId id = 0; id < nest.body.size(); ++id) {
    if (!needed[id] || nest.body[id].kind != OpKind::Inside) continue;
    const Expr end = nest.body[id].index[0] + nest.axes()[kJoinedAxis] + 1;
    if (end.is_constant()) ends.insert(end.constant());
  }
  return ends;
}

}  // namespace

bool can_join_matmuls(const LoopNest& first, const LoopNest& second) {
  const Op *const a = sole_activation(first), *const b = sole_activation(second);
  if (a == nullptr || b == nullptr || *a != *b) return false;
  std::vector<Expr> extents = first.extents;
  extents[kJoinedAxis] = second.extents[kJoinedAxis];
  return extents == second.extents;
}

LoopNest join_matmuls(std::span<const LoopNest> matmuls) {
  LoopNest joined{matmuls[0].extents, matmuls[0].outer_rank, {}};
  for (const LoopNest& matmul : matmuls.subspan(1))
    joined.extents[kJoinedAxis] = joined.extents[kJoinedAxis] + matmul.extents[kJoinedAxis];
  Body& body = joined.body;
  const auto inside = [&](const Expr& index) {
    return body.add({.kind = OpKind::Inside, .dtype = DType::Bool, .index = {index}});
  };
  std::vector<Expr> axes = joined.axes();
  Expr& column = axes[kJoinedAxis];
  for (const LoopNest& matmul : matmuls) {
    const Expr& width = matmul.extents[kJoinedAxis];
    const OpId has_begun = inside(column);
    const OpId is_own = body.both(has_begun, inside(width - 1 - column));
    const std::vector<Placement> placements = place(matmul);
    Copier copier(matmul.body, axes);
    for (OpId id = 0; id < matmul.body.size(); ++id) {
      Op op = copier.translate(id);
      const bool varies = (placements[id].axes >> kJoinedAxis & 1) != 0;
      if (op.writes() || (varies && (op.accesses_memory() || op.is_check())))
        op.mask = body.both(op.mask, is_own);
      copier.bind(id, body.add(std::move(op)));
    }
    column = column - width;
  }
  return pruned(std::move(joined));
}

std::vector<LoopNest> parts_of_matmul(const LoopNest& nest) {
  std::set<int64_t> ends = ends_of_weights(nest);
  if (ends.empty()) return {nest};
  ends.insert(nest.extents[kJoinedAxis].constant());
  std::vector<LoopNest> parts;
  int64_t first = 0;
  for (const int64_t end : ends) {
    LoopNest part{nest.extents, nest.outer_rank, {}};
    part.extents[kJoinedAxis] = end - first;
    std::vector<Expr> axes = part.axes();
    axes[kJoinedAxis] = axes[kJoinedAxis] + std::exchange(first, end);
    Copier copier(nest.body, std::move(axes));
    for (const OpId write : writes_of(nest.body)) {
      const OpId mask = nest.body[write].mask;
      const Op* const test = mask == kNoOp ? nullptr : &part.body[copier.copy(mask, part.body)];
      if (test == nullptr || test->kind != OpKind::Constant || test->integer != 0)
        copier.copy(write, part.body);
    }
    parts.push_back(pruned(std::move(part)));
  }
  return parts;
}

}  // namespace ferrite
