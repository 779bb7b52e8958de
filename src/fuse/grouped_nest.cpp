#include "fuse/grouped_nest.h"

#include <algorithm>

#include "fuse/matmul_nest.h"
#include "ir/contraction.h"
#include "ir/layout.h"
#include "lower/views.h"

namespace ferrite {
namespace {

enum GroupedAxis : uint8_t { kGroup, kRow, kColumn, kTerm };

struct GroupBounds {
  Expr start;
  OpId is_inside = kNoOp;
};

// With `covers_axis`, the last group goes on to the axis's end.
GroupBounds add_group_bounds(LoopNest& nest, const Tensor& offsets, int axis, bool covers_axis) {
  Body& body = nest.body;
  const Expr group = nest.axes()[kGroup], extent = nest.extents[axis];
  const OpId zero = body.integer(DType::I64, 0);
  const OpId most = body.add({.kind = OpKind::Index, .dtype = DType::I64, .index = {extent}});
  const auto inside = [&](const Expr& index) {
    return body.add({.kind = OpKind::Inside, .dtype = DType::Bool, .index = {index}});
  };
  const auto end_of = [&](const Expr& number, OpId least) {
    const OpId end = body.add({.kind = OpKind::Load,
                               .dtype = offsets.dtype,
                               .index = {offset_of(offsets, Shape{number})},
                               .ref = offsets.buffer,
                               .stored = offsets.dtype});
    return body.apply(OpKind::Min, body.apply(OpKind::Max, body.cast(end, DType::I64), least),
                      most);
  };
  const OpId previous = end_of(max(group - 1, 0), zero);
  const OpId start = body.apply(OpKind::Select, inside(group - 1), previous, zero);
  OpId end = end_of(group, start);
  if (covers_axis)
    end = body.apply(OpKind::Select, inside(nest.extents[kGroup] - 2 - group), end, most);
  const OpId length = body.apply(OpKind::Sub, end, start);
  return {Expr::loaded(start, extent + 1),
          inside(Expr::loaded(length, extent + 1) - 1 - nest.axes()[axis])};
}

}  // namespace

std::optional<LoopNest> grouped_nest(const Program& program, const Matmul& matmul) {
  if (matmul.scale_a != kNoValue || matmul.bias != kNoValue) return std::nullopt;
  for (const ValueId id : {matmul.a, matmul.b, matmul.result, matmul.offsets}) {
    if (id != kNoValue && (!program.buffers[program.values[id].buffer].type ||
                           program.values[id].device != program.values[matmul.result].device ||
                           program.values[id].elements() == 0)) {
      return std::nullopt;
    }
  }
  const Tensor &a = program.values[matmul.a], &b = program.values[matmul.b];
  const Tensor& result = program.values[matmul.result];
  const bool is_divided = a.rank() == 2 || b.rank() == 2;
  const DType type = result.dtype;
  if (!is_float(type) || a.dtype != type || b.dtype != type ||
      is_divided != (matmul.offsets != kNoValue)) {
    return std::nullopt;
  }
  const Expr groups = (is_divided ? program.values[matmul.offsets] : a).sizes[0];
  LoopNest nest{{groups, a.sizes[a.rank() - 2], b.sizes.back(), a.sizes.back()}, 3, {}};
  // Tracing lets through sizes for which PyTorch must raise.
  const auto fits = [&](const Tensor& x) { return x.rank() == 2 || x.sizes[0] == groups; };
  if (b.sizes[b.rank() - 2] != nest.extents[kTerm] || !fits(a) || !fits(b)) return std::nullopt;

  Body& body = nest.body;
  Shape at = nest.axes();
  const GroupedAxis divided = a.rank() == 3 ? kColumn : b.rank() == 3 ? kRow : kTerm;
  OpId is_inside = kNoOp;
  if (is_divided) {
    const GroupBounds bounds =
        add_group_bounds(nest, program.values[matmul.offsets], divided, false);
    at[divided] = at[divided] + bounds.start;
    is_inside = bounds.is_inside;
  }
  const auto access = [&](OpKind kind, const Tensor& x, GroupedAxis down, GroupedAxis across,
                          OpId value) {
    Shape index{at[kGroup], at[down], at[across]};
    index.erase(index.begin(), index.end() - x.rank());
    return body.add({.kind = kind,
                     .dtype = computed(type),
                     .args = {value, kNoOp, kNoOp},
                     .mask = divided == down || divided == across ? is_inside : kNoOp,
                     .index = {offset_of(x, index)},
                     .ref = x.buffer,
                     .stored = type});
  };
  const auto factor = [&](const Tensor& x, GroupedAxis down, GroupedAxis across) {
    const OpId value = access(OpKind::Load, x, down, across, kNoOp);
    if (divided != kTerm) return value;
    return body.apply(OpKind::Select, is_inside, value, body.constant(computed(type), 0));
  };
  const OpId left = factor(a, kRow, kTerm), right = factor(b, kTerm, kColumn);
  const OpId sum = body.add({.kind = OpKind::Reduce,
                             .dtype = computed(type),
                             .args = {body.apply(OpKind::Mul, left, right), kNoOp, kNoOp},
                             .ref = static_cast<int>(Reducer::Dot),
                             .stored = type});
  access(OpKind::Store, result, kRow, kColumn, sum);
  return pruned(std::move(nest));
}

std::optional<LoopNest> one_group_nest(const Program& program, const Matmul& matmul) {
  if (!grouped_nest(program, matmul)) return std::nullopt;
  const Tensor& a = program.values[matmul.a];
  Tensor weight = program.values[matmul.b];
  if (a.rank() != 2 || weight.rank() != 3) return std::nullopt;
  weight.sizes = {1, weight.sizes[2], weight.sizes[1]};
  weight.strides = {0, weight.strides[2], weight.strides[1]};
  const auto as_batch = [](const Tensor& matrix) { return unsqueezed(matrix, dims_between(0, 1)); };
  return matmul_nest(program, {as_batch(a), weight, as_batch(program.values[matmul.result])},
                     a.sizes[0]);
}

std::optional<LoopNest> with_rows_in_groups(const Program& program, const Matmul& matmul,
                                            const LoopNest& one_group) {
  const std::optional<Contraction> contraction = Contraction::of(one_group);
  if (!contraction || one_group.body.has(OpKind::SumOverRows)) return std::nullopt;
  const Tensor& weights = program.values[matmul.b];
  LoopNest nest{one_group.extents, one_group.outer_rank, {}};
  nest.extents[kGroup] = weights.sizes[0];
  // The product's rows past the last offset are unspecified, but an epilogue may mask them out.
  const GroupBounds bounds = add_group_bounds(nest, program.values[matmul.offsets], kRow, true);
  Shape at = nest.axes();
  at[kRow] = at[kRow] + bounds.start;
  Copier copier(one_group.body, at);
  for (OpId id = 0; id < one_group.body.size(); ++id) {
    Op op = copier.translate(id);
    if (std::ranges::count(contraction->weights, id) > 0) {
      op.index[0] = op.index[0] + at[kGroup] * weights.strides[0];
    } else if (op.writes() || op.is_check() ||
               (op.kind == OpKind::Load && op.index[0].mentions().loaded)) {
      op.mask = nest.body.both(op.mask, bounds.is_inside);
    }
    copier.bind(id, nest.body.add(std::move(op)));
  }
  return nest;
}

}  // namespace ferrite
