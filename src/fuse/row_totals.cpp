#include "fuse/row_totals.h"

#include <algorithm>
#include <map>

#include "ir/axes.h"
#include "ir/layout.h"
#include "ir/unroll.h"

namespace ferrite {
namespace {

constexpr double kShortestRow = 8;
constexpr double kFewestSplitPoints = 1 << 20;  // that take longer to read than a launch

// Whether the nest does nothing but reduce, in one sweep, and store what it makes of the results.
bool only_reduces(const LoopNest& nest, const std::vector<Placement>& placements) {
  for (OpId id = 0; id < nest.body.size(); ++id) {
    const Op& op = nest.body[id];
    const Placement& at = placements[id];
    if (op.kind == OpKind::Scan || op.multiplies_matrices() ||
        (op.kind == OpKind::Reduce && (!has_plain_state(op.reducer()) || at.pass > 1)) ||
        (op.writes() && at.level != Level::Row)) {
      return false;
    }
  }
  return true;
}

// Knows the rows that earlier steps have reduced.
class ReducedRows {
 public:
  void note(const LoopNest& nest) {
    std::optional<Rows> rows;
    if (nest.has_inner()) rows = {product(nest.inner()), true};
    for (const Op& op : nest.body) {
      if (nest.has_inner() || op.kind != OpKind::Load || !lengths_.contains(op.ref)) continue;
      const Rows& known = lengths_.at(op.ref);
      if (axes_of_rows(nest, op, nest.outer_mask()) != 0) {
        rows = {known.length, false};
      } else if (known.is_statistic &&
                 points_of(nest, op.index[0].mentions().axes) == product(nest.extents)) {
        rows = known;
      }
    }
    if (!rows || nominal(rows->length) < kShortestRow) return;
    for (const OpId id : writes_of(nest.body)) lengths_[nest.body[id].ref] = *rows;
  }

  // The inner axes that number such rows, or none.
  uint64_t axes_of_rows(const LoopNest& nest) const {
    if (!only_reduces(nest, place(nest))) return 0;
    for (const Op& op : nest.body) {
      if (const uint64_t axes = axes_of_rows(nest, op, nest.inner_mask())) return axes;
    }
    return 0;
  }

 private:
  struct Rows {
    Expr length;
    bool is_statistic = false;  // else the buffer is a map that needs one, at each element
  };

  // Those among `axes` that are left once a row has taken its own.
  uint64_t axes_of_rows(const LoopNest& nest, const Op& load, uint64_t axes) const {
    if (load.kind != OpKind::Load || !lengths_.contains(load.ref) ||
        load.index[0].mentions().loaded)
      return 0;
    const auto& [length, is_statistic] = lengths_.at(load.ref);
    uint64_t others = load.index[0].mentions().axes & axes;
    if (!is_statistic && nest.rank() > 0) others &= ~(uint64_t{1} << (nest.rank() - 1));
    return points_of(nest, axes & ~others) == length ? others : 0;
  }

  std::map<BufferId, Rows> lengths_;
};

// Returns the step for each row, and leaves the rest in `step`.
Step split_off_rows(Step& step, uint64_t row_axes, Program& program) {
  const LoopNest whole = std::move(step.nest());
  LoopNest rows{{whole.outer().begin(), whole.outer().end()}, whole.outer_rank, {}};
  std::vector<Expr> old_axes = make_axes(whole.extents);
  for (const bool is_outer : {true, false}) {
    for (int axis = whole.outer_rank; axis < whole.rank(); ++axis) {
      if ((((row_axes >> axis) & 1) != 0) != is_outer) continue;
      old_axes[axis] = Expr::axis(rows.rank(), whole.extents[axis]);
      rows.extents.push_back(whole.extents[axis]);
      rows.outer_rank += is_outer ? 1 : 0;
    }
  }
  const Shape sizes(rows.outer().begin(), rows.outer().end());
  LoopNest rest{sizes, whole.outer_rank, {}};
  Copier to_rows(whole.body, old_axes), to_rest(whole.body, old_axes);
  for (OpId id = 0; id < whole.body.size(); ++id) {
    Op reduce = whole.body[id];
    if (reduce.kind != OpKind::Reduce) continue;
    const auto buffer = static_cast<BufferId>(program.buffers.size());
    const TensorType type{reduce.dtype, step.device, sizes, contiguous_strides(sizes)};
    program.buffers.push_back({.type = type, .storage = buffer, .computed = true});
    Op access{.kind = OpKind::Load,
              .dtype = reduce.dtype,
              .index = {offset_of(type, make_axes(sizes))},
              .ref = buffer,
              .stored = reduce.dtype};
    reduce.args[0] = rest.body.add(access);
    to_rest.bind(id, rest.body.add(reduce));
    access.kind = OpKind::Store;
    access.args[0] = to_rows.copy(id, rows.body);
    rows.body.add(access);
  }
  for (const OpId id : writes_of(whole.body)) to_rest.copy(id, rest.body);
  step.nest() = std::move(rest);
  return {.work = std::move(rows), .device = step.device, .origins = step.origins};
}

}  // namespace

int reduce_by_rows(Program& program) {
  ReducedRows rows;
  std::vector<Step> steps;
  int count = 0;
  for (Step& step : program.steps) {
    if (step.is_nest() && !step.scatters) {
      const bool is_large = nominal(product(step.nest().extents)) >= kFewestSplitPoints;
      if (const uint64_t axes = is_large ? rows.axes_of_rows(step.nest()) : 0) {
        steps.push_back(split_off_rows(step, axes, program));
        ++count;
      } else {
        rows.note(step.nest());
      }
    }
    steps.push_back(std::move(step));
  }
  program.steps = std::move(steps);
  return count;
}

}  // namespace ferrite
