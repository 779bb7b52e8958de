#include "fuse/attention_factors.h"

#include "sym/polynomial.h"

namespace ferrite {
namespace {

// Whether the access walks lines of a matrix, each of which lies together in memory.
bool walks_lines(const LoopNest& nest, const Op& access) {
  const Expr& offset = access.index.back();
  const int width = nest.outer_rank - 1, depth = nest.rank() - 1;
  // A shallow product's depth is clamped, so the first step must stand for all.
  const auto step_along = [&](int axis) {
    return substitute_axis(offset, axis, 1) - substitute_axis(offset, axis, 0);
  };
  return stride_of(offset, width - 1) && stride_of(offset, nest.outer_rank) &&
         step_along(offset.uses_axis(width) ? width : depth) == 1;
}

// The earliest buffer of `type` that the read is an exact copy of, or else the read itself.
Op stored_source(const DataFlow& flow, int position, const LoopNest& nest, Op read, DType type) {
  Op best = read;
  while (read.stored == type || read.stored == computed(type)) {
    if (read.stored == type && (best.stored != type || walks_lines(nest, read))) {
      best = read;
      best.kind = OpKind::Load;
      best.index = {read.index.back()};
    }
    if (read.kind != OpKind::Read || flow.epochs[flow.maps[read.ref]] != flow.epochs[position])
      break;
    const Op* const source = flow.source_of(read.ref);
    if (source == nullptr || !source->inputs().empty()) break;
    const Body& copy = flow.map_of(read.ref)->body;
    read = Copier(copy, {read.index.begin(), read.index.end() - 1})
               .translate(static_cast<OpId>(source - &copy[0]));
  }
  return best;
}

}  // namespace

LoopNest with_stored_factors(const DataFlow& flow, int position, const LoopNest& nest) {
  const Body& body = nest.body;
  std::map<OpId, DType> factors;
  for (const Op& op : body) {
    if (!op.multiplies_matrices()) continue;
    for (int side = op.kind == OpKind::Contract ? 0 : 1; side < 2; ++side) {
      const Op& factor = body[op.args[side]];
      factors[factor.kind == OpKind::Select ? factor.args[1] : op.args[side]] = op.stored;
    }
  }
  LoopNest result{nest.extents, nest.outer_rank, {}};
  Copier copier(body, nest.axes());
  for (OpId id = 0; id < body.size(); ++id) {
    Op op = copier.translate(id);
    if (op.kind == OpKind::Read && op.inputs().empty() && factors.contains(id))
      op = stored_source(flow, position, nest, std::move(op), factors[id]);
    copier.bind(id, result.body.add(std::move(op)));
  }
  return result;
}

}  // namespace ferrite
