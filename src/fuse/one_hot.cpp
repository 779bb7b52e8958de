#include "fuse/one_hot.h"

namespace ferrite {
namespace {

struct OneHot {
  OpId target, value, zero;
};

std::optional<OneHot> match(const LoopNest& nest, const Op& sum,
                            const std::vector<Placement>& placements) {
  const Body& body = nest.body;
  if (sum.kind != OpKind::Reduce || sum.reducer() != Reducer::Sum) return std::nullopt;
  const Op& select = body[sum.args[0]];
  if (select.kind != OpKind::Select) return std::nullopt;
  const auto [test, value, zero] = select.args;
  const bool is_zero =
      body[zero].kind == OpKind::Constant && body[zero].real == 0 && body[zero].integer == 0;
  if (body[test].kind != OpKind::Eq || !is_zero || placements[value].level != Level::Row) {
    return std::nullopt;
  }
  for (const int side : {0, 1}) {
    const Op& position = body[body[test].args[side]];
    const OpId target = body[test].args[1 - side];
    if (position.kind == OpKind::Index && position.index[0] == nest.axes()[nest.outer_rank] &&
        placements[target].level == Level::Row) {
      return OneHot{target, value, zero};
    }
  }
  return std::nullopt;
}

}  // namespace

LoopNest without_one_hot_sums(LoopNest nest) {
  if (nest.inner().size() != 1 || !nest.body.has(OpKind::Select)) return nest;
  const std::vector<Placement> placements = place(nest);
  LoopNest result{nest.extents, nest.outer_rank, {}};
  Body& body = result.body;
  Copier copier(nest.body, nest.axes());
  for (OpId id = 0; id < nest.body.size(); ++id) {
    const std::optional<OneHot> found = match(nest, nest.body[id], placements);
    if (!found) {
      copier.bind(id, body.add(copier.translate(id)));
      continue;
    }
    const OpId target = copier[found->target];
    const OpId length =
        body.add({.kind = OpKind::Index, .dtype = DType::I64, .index = {nest.extents.back()}});
    const OpId not_negative = body.apply(OpKind::Le, body.integer(DType::I64, 0), target);
    const OpId in_range = body.both(not_negative, body.apply(OpKind::Lt, target, length));
    copier.bind(id,
                body.apply(OpKind::Select, in_range, copier[found->value], copier[found->zero]));
  }
  result = pruned(result);
  if (!result.body.has(OpKind::Reduce) && !result.body.has(OpKind::Scan)) result.extents.pop_back();
  return result;
}

}  // namespace ferrite
