#include "fuse/rounding.h"

#include <algorithm>

namespace ferrite {

OpId as_stored(Body& body, OpId value, DType stored, BufferId provisional_for) {
  if (!is_narrow_float(stored)) return value;
  return body.add({.kind = OpKind::Round,
                   .args = {value, kNoOp, kNoOp},
                   .stored = stored,
                   .integer = provisional_for + 1});
}

LoopNest without_stores(const LoopNest& nest, const std::vector<BufferId>& buffers) {
  const auto goes = [&](int64_t id) {
    return std::binary_search(buffers.begin(), buffers.end(), id);
  };
  LoopNest result{nest.extents, nest.outer_rank, {}};
  Copier copier(nest.body, nest.axes());
  for (OpId id = 0; id < nest.body.size(); ++id) {
    const Op& op = nest.body[id];
    if (op.kind == OpKind::Round && goes(op.integer - 1)) {
      copier.bind(id, copier[op.args[0]]);
    } else if (!op.writes() || !goes(op.ref)) {
      copier.bind(id, result.body.add(copier.translate(id)));
    }
  }
  return pruned(result);
}

LoopNest with_final_roundings(const LoopNest& nest) {
  LoopNest result{nest.extents, nest.outer_rank, {}};
  Copier copier(nest.body, nest.axes());
  for (OpId id = 0; id < nest.body.size(); ++id) {
    Op op = copier.translate(id);
    const auto operand_is = [&](OpKind kind) {
      return result.body[op.args[0]].kind == kind && result.body[op.args[0]].stored == op.stored;
    };
    if (op.kind == OpKind::Round) {
      op.integer = 0;
      if (operand_is(OpKind::Load) || operand_is(OpKind::Round)) {
        copier.bind(id, op.args[0]);
        continue;
      }
    }
    if (op.kind == OpKind::Store && operand_is(OpKind::Round)) {
      op.args[0] = result.body[op.args[0]].args[0];
    }
    copier.bind(id, result.body.add(std::move(op)));
  }
  return pruned(result);
}

}  // namespace ferrite
