#include "ir/nest.h"

#include <algorithm>

#include "support/text.h"

namespace ferrite {

std::vector<Expr> LoopNest::axes() const {
  std::vector<Expr> all = make_axes(extents);
  all.push_back(Expr::axis(rank(), slices));
  return all;
}

std::vector<Placement> place(const LoopNest& nest) {
  std::vector<Placement> placements(nest.body.size());
  for (OpId id = 0; id < nest.body.size(); ++id) {
    const Op& op = nest.body[id];
    Placement& here = placements[id];
    bool after_column_sum = op.kind == OpKind::ColumnSum;
    for (const Expr& expr : op.index) here.axes |= expr.mentions().axes;
    for (const OpId input : op.inputs()) {
      here.axes |= placements[input].axes;
      here.pass = std::max(here.pass, placements[input].pass);
      after_column_sum |= placements[input].level == Level::Column;
    }
    if (op.kind == OpKind::Contract) here.axes &= ~(uint64_t{1} << (nest.rank() - 1));
    if (op.kind == OpKind::Reduce || op.kind == OpKind::Attend || op.kind == OpKind::Weigh) {
      here.axes = nest.outer_mask();
      ++here.pass;
    }
    if (op.kind == OpKind::Scan) here.axes = nest.outer_mask() | nest.inner_mask();
    if (op.kind == OpKind::ColumnSum) here.axes = nest.inner_mask();
    if (op.kind == OpKind::SumOverRows && op.integer == 0) here.axes &= ~uint64_t{3};
    if ((here.axes & nest.inner_mask()) != 0) here.level = Level::Element;
    if (after_column_sum) here.level = Level::Column;
  }
  return placements;
}

LoopNest pruned(LoopNest nest) {
  const std::vector<bool> needed = needed_by(nest.body, writes_of(nest.body));
  if (std::find(needed.begin(), needed.end(), false) == needed.end()) return nest;
  LoopNest result{nest.extents, nest.outer_rank, {}, nest.slicing, nest.slices};
  Copier copier(nest.body, nest.axes());
  for (OpId id = 0; id < nest.body.size(); ++id) {
    if (needed[id]) copier.bind(id, result.body.add(copier.translate(id)));
  }
  return result;
}

bool only_maps_and_reduces(const LoopNest& nest) {
  const Body& body = nest.body;
  return !body.has_atomics() && !body.has(OpKind::Scan) && !body.has(OpKind::ColumnSum) &&
         std::ranges::none_of(body, &Op::multiplies_matrices);
}

LoopNest rewritten(const LoopNest& nest, const std::function<OpId(Op, Body&)>& replace) {
  LoopNest result{nest.extents, nest.outer_rank, {}, nest.slicing, nest.slices};
  Copier copier(nest.body, nest.axes());
  for (OpId id = 0; id < nest.body.size(); ++id)
    copier.bind(id, replace(copier.translate(id), result.body));
  return result;
}

LoopNest reindexed(const LoopNest& nest, std::vector<Expr> extents, int outer_rank,
                   std::vector<Expr> old_axes) {
  LoopNest result{std::move(extents), outer_rank, {}, nest.slicing, nest.slices};
  old_axes.resize(nest.rank());
  old_axes.push_back(result.axes().back());
  Copier(nest.body, std::move(old_axes)).copy_all(result.body);
  return pruned(std::move(result));
}

void append(std::string& out, const LoopNest& nest) {
  out += cat("for [", join(nest.outer()), "] x [", join(nest.inner()), "]");
  if (nest.slicing != Slicing::None) {
    out +=
        cat(nest.slicing == Slicing::Inner ? " inner" : " outer", " in ", nest.slices, " slices");
  }
  out += cat("\n", nest.body);
}

}  // namespace ferrite
