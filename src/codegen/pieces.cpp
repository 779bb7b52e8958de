#include "codegen/pieces.h"

#include <bit>
#include <set>

#include "sym/interval.h"
#include "sym/polynomial.h"

namespace ferrite {
namespace {

constexpr size_t kMostPieces = 8;  // each has code of its own

LoopNest restricted(const LoopNest& nest, int axis, int64_t begin, int64_t end) {
  LoopNest piece{nest.extents, nest.outer_rank, {}, nest.slicing, nest.slices};
  Body& body = piece.body;
  Copier copier(nest.body, nest.axes());
  for (OpId id = 0; id < nest.body.size(); ++id) {
    const std::optional<Threshold> test = threshold_of(nest.body[id], axis);
    if (test && (test->position <= begin || test->position >= end)) {
      copier.bind(id,
                  body.integer(DType::Bool, (test->position >= end) == test->holds_below ? 1 : 0));
      continue;
    }
    Op op = copier.translate(id);
    const bool is_masked_off =
        op.mask != kNoOp && body[op.mask].kind == OpKind::Constant && body[op.mask].integer == 0;
    copier.bind(id, is_masked_off && op.accesses_memory() ? body.integer(op.dtype, 0)
                                                          : body.add(std::move(op)));
  }
  return pruned(std::move(piece));
}

}  // namespace

std::optional<Threshold> threshold_of(const Op& op, int axis) {
  if (op.kind != OpKind::Inside) return std::nullopt;
  const Expr offset = substitute_axis(op.index[0], axis, 0);
  const std::optional<Expr> stride = stride_of(op.index[0], axis);
  if (!stride || !offset.is_constant()) return std::nullopt;
  if (*stride == 1) return Threshold{-offset.constant(), false};
  if (*stride == -1) return Threshold{offset.constant() + 1, true};
  return std::nullopt;
}

std::vector<Piece> pieces_of_columns(const LoopNest& nest, const Contraction& contraction,
                                     int64_t grain) {
  if (!std::has_single_bit(contraction.column_axes)) return {{0, kNoUpperBound, nest}};
  const int axis = std::countr_zero(contraction.column_axes);
  const Expr& extent = nest.extents[axis];
  std::set<int64_t> ends;
  for (const Op& op : nest.body) {
    const std::optional<Threshold> test = threshold_of(op, axis);
    if (test && extent.is_constant() && test->position % grain == 0 && test->position > 0 &&
        test->position < extent.constant()) {
      ends.insert(test->position);
    }
  }
  if (ends.empty() || ends.size() >= kMostPieces) return {{0, kNoUpperBound, nest}};
  ends.insert(extent.constant());
  std::vector<Piece> pieces;
  for (const int64_t end : ends) {
    const int64_t begin = pieces.empty() ? 0 : pieces.back().end;
    pieces.push_back({begin, end, restricted(nest, axis, begin, end)});
  }
  return pieces;
}

}  // namespace ferrite
