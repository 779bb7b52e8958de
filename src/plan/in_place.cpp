#include "plan/in_place.h"

#include <algorithm>

#include "ir/layout.h"

namespace ferrite {

bool can_overwrite(const Program& program, const Step& step, BufferId operand, BufferId result) {
  if (!step.is_nest() || step.scatters || step.mutates || !step.batch.empty() ||
      step.nest().has_inner())
    return false;
  const TensorType &from = program.type_of(operand), &to = program.type_of(result);
  if (from.dtype != to.dtype || from.device != to.device || from.elements() != to.elements() ||
      !is_dense(from) || !is_dense(to) || product(step.nest().extents) != to.elements()) {
    return false;
  }
  const auto accesses = [](const Op& op, BufferId id) {
    return op.accesses_memory() && op.ref == id;
  };
  const Body& body = step.nest().body;
  const auto store = std::ranges::find_if(body, [&](const Op& op) { return accesses(op, result); });
  if (store == body.end() || store->kind != OpKind::Store || store->mask != kNoOp) return false;
  const auto is_harmless = [&](const Op& op) {
    return !accesses(op, operand) || (op.kind == OpKind::Load && op.index == store->index);
  };
  return std::all_of(body.begin(), store, is_harmless) &&
         std::none_of(store + 1, body.end(),
                      [&](const Op& op) { return accesses(op, operand) || accesses(op, result); });
}

}  // namespace ferrite
