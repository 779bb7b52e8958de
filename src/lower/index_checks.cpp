#include "lower/index_checks.h"

#include <algorithm>
#include <set>

#include "ir/attention_nest.h"
#include "ir/coverage.h"
#include "ir/layout.h"

namespace ferrite {
namespace {

std::vector<OpId> checks_in(std::span<const Expr> coordinates) {
  return Op{.index = {coordinates.begin(), coordinates.end()}}.inputs();
}

bool is_tagged(const Op& op) { return op.is_check() && op.integer != 0; }

// The axes that the nest's tagged checks vary with, one bit each.
uint64_t checked_axes(const LoopNest& nest) {
  const std::vector<Placement> placements = place(nest);
  uint64_t axes = 0;
  for (OpId id = 0; id < nest.body.size(); ++id) {
    if (is_tagged(nest.body[id])) axes |= placements[id].axes;
  }
  return axes;
}

bool has_axis(uint64_t axes, int axis) { return ((axes >> axis) & 1) != 0; }

// A map over the checked axes alone. It stores a flag that depends on every check.
Step standby_for(const Step& step, Program& program) {
  const LoopNest& nest = step.nest();
  const uint64_t checked = checked_axes(nest);
  Step standby{.device = step.device, .origins = step.origins};
  Shape& extents = standby.nest().extents;
  Shape old_axes(nest.rank());
  for (int axis = 0; axis < nest.rank(); ++axis) {
    if (!has_axis(checked, axis)) continue;
    old_axes[axis] = Expr::axis(standby.nest().outer_rank++, nest.extents[axis]);
    extents.push_back(nest.extents[axis]);
  }
  Body& body = standby.nest().body;
  Copier copier(nest.body, old_axes);
  OpId flag = kNoOp;
  for (OpId id = 0; id < nest.body.size(); ++id) {
    if (!is_tagged(nest.body[id])) continue;
    standby.stands_by_for.push_back(nest.body[id].integer);
    const OpId nonzero = body.cast(copier.copy(id, body), DType::Bool);
    flag = flag == kNoOp ? nonzero : body.apply(OpKind::Or, flag, nonzero);
  }
  const auto buffer = static_cast<BufferId>(program.buffers.size());
  const TensorType type{DType::Bool, step.device, extents, contiguous_strides(extents)};
  program.buffers.push_back({.type = type, .storage = buffer, .computed = true, .kept = true});
  body.add({.kind = OpKind::Store,
            .dtype = DType::Bool,
            .args = {flag, kNoOp, kNoOp},
            .index = {offset_of(type, make_axes(extents))},
            .ref = buffer,
            .stored = DType::Bool});
  return standby;
}

}  // namespace

LoopNest untagged(const LoopNest& nest) {
  return rewritten(nest, [](Op op, Body& body) {
    if (op.is_check()) op.integer = 0;
    return body.add(std::move(op));
  });
}

OpId after_checks(Body& body, OpId value, std::span<const Expr> coordinates, const Expr& offset) {
  const std::vector<OpId> checks = checks_in(coordinates);
  if (checks.empty()) return value;
  std::vector<OpId> roots = checks_in({&offset, 1});
  roots.push_back(value);
  const std::vector<bool> needed = needed_by(body, roots);
  for (const OpId check : checks) {
    if (needed[check]) continue;
    const OpId passed = body.apply(OpKind::Le, body.integer(DType::I64, 0), check);
    // Any constant but `value` itself, with which the selection would fold away.
    const OpId zero = body.integer(body[value].dtype, 0);
    const OpId never = value == zero ? body.integer(body[value].dtype, 1) : zero;
    value = body.apply(OpKind::Select, passed, value, never);
  }
  return value;
}

void add_standby_checks(Program& program) {
  std::vector<Step> steps;
  for (Step& step : program.steps) {
    steps.push_back(std::move(step));
    if (steps.back().is_nest() && std::ranges::any_of(steps.back().nest().body, is_tagged)) {
      steps.push_back(standby_for(steps.back(), program));
    }
  }
  program.steps = std::move(steps);
}

std::optional<LoopNest> untagged_if_skipped(const LoopNest& definition, const Op& read,
                                            const LoopNest& reader) {
  if (std::ranges::none_of(definition.body, is_tagged)) return std::nullopt;
  // Attention skips the keys that a mask hides.
  if (!is_attention(reader) && covers(reader, read, definition.extents, checked_axes(definition)))
    return std::nullopt;
  return untagged(definition);
}

void drop_needless_standby_checks(Program& program) {
  std::set<int64_t> certain;
  for (const Step& step : program.steps) {
    if (!step.is_nest() || !step.stands_by_for.empty()) continue;
    for (const Op& op : step.nest().body) {
      if (is_tagged(op)) certain.insert(op.integer);
    }
  }
  const auto is_needless = [&](const Step& step) {
    // A check that is gone from the step has been folded, as that of a constant divisor is.
    return !step.stands_by_for.empty() && std::ranges::none_of(step.nest().body, [&](const Op& op) {
      return is_tagged(op) && !certain.contains(op.integer) &&
             std::ranges::count(step.stands_by_for, op.integer) > 0;
    });
  };
  if (std::erase_if(program.steps, is_needless) > 0) remove_dead_work(program);
  for (Step& step : program.steps) {
    if (step.is_nest() && std::ranges::any_of(step.nest().body, is_tagged))
      step.nest() = untagged(step.nest());
  }
}

}  // namespace ferrite
