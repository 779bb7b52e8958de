#include "ir/unroll.h"

#include <algorithm>
#include <deque>

#include "support/error.h"

namespace ferrite {
namespace {

// Each way to pick a number below factors[a] for the axes from `first` to just before `last`.
std::vector<std::vector<int>> picks_of(const std::vector<int>& factors, int first, int last) {
  std::vector<std::vector<int>> picks{std::vector<int>(factors.size())};
  for (int axis = first; axis < last; ++axis) {
    std::vector<std::vector<int>> longer;
    for (std::vector<int>& pick : picks) {
      for (pick[axis] = 0; pick[axis] < factors[axis]; ++pick[axis]) longer.push_back(pick);
    }
    picks = std::move(longer);
  }
  return picks;
}

// Adds one row of `nest` to `body`. Each copier gives one of the elements that a step takes of it.
void add_row(const LoopNest& nest, std::deque<Copier>& elements, OpId is_stored, Body& body) {
  const std::vector<Placement> placements = place(nest);
  const auto translated = [&](OpId id, Copier& copier) {
    for (const OpId input : nest.body[id].inputs()) copier.copy(input, body);
    return copier.translate(id);
  };
  for (OpId id = 0; id < nest.body.size(); ++id) {
    const Op& op = nest.body[id];
    FERRITE_ASSERT(op.kind != OpKind::Scan && op.kind != OpKind::ColumnSum);
    if (op.kind == OpKind::Reduce) {
      Op reduce = translated(id, elements[0]);
      for (size_t i = 1; i < elements.size(); ++i) {
        FERRITE_ASSERT(op.reducer() == Reducer::Sum || op.reducer() == Reducer::Dot);
        reduce.args[0] =
            body.apply(OpKind::Add, reduce.args[0], elements[i].copy(op.args[0], body));
      }
      const OpId made = body.add(std::move(reduce));
      for (Copier& element : elements) element.bind(id, made);
    } else if (op.writes()) {
      const size_t copies = placements[id].level == Level::Element ? elements.size() : 1;
      for (size_t i = 0; i < copies; ++i) {
        Op store = translated(id, elements[i]);
        store.mask = body.both(store.mask, is_stored);
        elements[i].bind(id, body.add(std::move(store)));
      }
    }
  }
}

OpId log_add_exp(Body& body, OpId a, OpId b) {
  const OpId peak = body.apply(OpKind::Max, a, b);
  // Equal infinities have no difference.
  const OpId gap =
      body.apply(OpKind::Select, body.apply(OpKind::Eq, a, b), body.constant(body[a].dtype, 0),
                 body.apply(OpKind::Sub, body.apply(OpKind::Min, a, b), peak));
  return body.apply(OpKind::Add, peak, body.apply(OpKind::Log1p, body.apply(OpKind::Exp, gap)));
}

}  // namespace

bool has_plain_state(Reducer reducer) {
  return reducer != Reducer::Dot && reducer != Reducer::Sorted && state_size(reducer) == 1;
}

OpId merged_states(Body& body, Reducer reducer, OpId a, OpId b) {
  switch (reducer) {
    case Reducer::Product: return body.apply(OpKind::Mul, a, b);
    case Reducer::Max: return body.apply(OpKind::Max, a, b);
    case Reducer::Min: return body.apply(OpKind::Min, a, b);
    case Reducer::LogAddExp: return log_add_exp(body, a, b);
    default: return body.apply(OpKind::Add, a, b);
  }
}

bool can_unroll_rows(const LoopNest& nest) {
  return nest.inner().size() == 1 && nest.extents.back().is_constant() &&
         nest.extents.back() != 0 && nest.slicing == Slicing::None &&
         std::ranges::none_of(nest.body, [](const Op& op) {
           const bool reduces = op.kind == OpKind::Reduce || op.kind == OpKind::Scan;
           return reduces ? !has_plain_state(op.reducer())
                          : op.kind == OpKind::ColumnSum || op.multiplies_matrices();
         });
}

LoopNest with_rows_unrolled(const LoopNest& nest) {
  LoopNest result{{nest.outer().begin(), nest.outer().end()}, nest.outer_rank, {}};
  Body& body = result.body;
  std::deque<Copier> elements;
  for (int64_t position = 0; position < nest.extents.back().constant(); ++position) {
    std::vector<Expr> axes = make_axes(result.extents);
    axes.emplace_back(position);
    elements.emplace_back(nest.body, std::move(axes));
  }
  const std::vector<Placement> placements = place(nest);
  for (OpId id = 0; id < nest.body.size(); ++id) {
    const Op& op = nest.body[id];
    const bool reduces = op.kind == OpKind::Reduce || op.kind == OpKind::Scan;
    // A sum starts at +0, so that of negative zeros is positive.
    OpId value = reduces && op.reducer() == Reducer::Sum ? body.constant(op.dtype, 0) : kNoOp;
    for (Copier& element : elements) {
      if (reduces) {
        const OpId own = element[op.args[0]];
        value = value == kNoOp ? own : merged_states(body, op.reducer(), value, own);
      } else if (value == kNoOp || placements[id].level == Level::Element) {
        value = body.add(element.translate(id));
      }
      element.bind(id, value);
    }
    if (op.kind != OpKind::Reduce) continue;
    for (Copier& element : elements) element.bind(id, value);
  }
  return pruned(std::move(result));
}

LoopNest unrolled(const LoopNest& nest, const std::vector<int>& factors) {
  FERRITE_ASSERT(factors.size() == nest.rank() && nest.slicing == Slicing::None);
  LoopNest result{nest.extents, nest.outer_rank, {}};
  for (int axis = 0; axis < nest.rank(); ++axis) {
    FERRITE_ASSERT(axis < nest.outer_rank || mod(nest.extents[axis], factors[axis]) == 0);
    result.extents[axis] = ceil_div(nest.extents[axis], factors[axis]);
  }
  const std::vector<Expr> steps = result.axes();
  for (const std::vector<int>& row : picks_of(factors, 0, nest.outer_rank)) {
    std::vector<Expr> axes = steps;
    OpId is_stored = kNoOp;
    for (int axis = 0; axis < nest.outer_rank; ++axis) {
      if (row[axis] == 0) continue;
      axes[axis] = steps[axis] + result.extents[axis] * row[axis];
      if (mod(nest.extents[axis], factors[axis]) == 0) continue;
      const Expr last = nest.extents[axis] - 1;
      const Op inside{.kind = OpKind::Inside, .dtype = DType::Bool, .index = {last - axes[axis]}};
      is_stored = result.body.both(is_stored, result.body.add(inside));
      axes[axis] = min(axes[axis], last);
    }
    std::deque<Copier> elements;
    for (const std::vector<int>& element : picks_of(factors, nest.outer_rank, nest.rank())) {
      for (int axis = nest.outer_rank; axis < nest.rank(); ++axis)
        axes[axis] = steps[axis] * factors[axis] + element[axis];
      elements.emplace_back(nest.body, axes);
    }
    add_row(nest, elements, is_stored, result.body);
  }
  return pruned(std::move(result));
}

LoopNest with_axis_split(const LoopNest& nest, int axis, const Expr& factor) {
  std::vector<Expr> extents = nest.extents;
  extents[axis] = floor_div(extents[axis], factor);
  extents.insert(extents.begin() + axis + 1, factor);
  std::vector<Expr> axes = make_axes(extents);
  axes[axis] = axes[axis] * factor + axes[axis + 1];
  axes.erase(axes.begin() + axis + 1);
  return reindexed(nest, std::move(extents), nest.outer_rank + (axis < nest.outer_rank ? 1 : 0),
                   std::move(axes));
}

LoopNest with_last_outer_axis(const LoopNest& nest, int axis) {
  const int end = nest.outer_rank;
  std::vector<Expr> extents = nest.extents;
  std::rotate(extents.begin() + axis, extents.begin() + axis + 1, extents.begin() + end);
  std::vector<Expr> axes = make_axes(extents);
  std::rotate(axes.begin() + axis, axes.begin() + end - 1, axes.begin() + end);
  return reindexed(nest, std::move(extents), end, std::move(axes));
}

}  // namespace ferrite
