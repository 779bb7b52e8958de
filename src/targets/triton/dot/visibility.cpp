#include "targets/triton/dot/visibility.h"

#include <cmath>

#include "codegen/tile_bounds.h"
#include "ir/attention_nest.h"

namespace ferrite::triton {

TileVisibility add_tile_visibility(TiledNest& tiled) {
  Body& body = tiled.nest.body;
  const bool is_weight = body[tiled.products.result].kind == OpKind::Weigh;
  const auto is_fill = [&](OpId id) {
    return body[id].kind == OpKind::Constant &&
           (is_weight ? body[id].real == 0 : body[id].real <= kGreatestFill);
  };
  std::map<int, int> sides;
  for (int axis = tiled.whole.rank(); axis < tiled.nest.rank(); ++axis)
    sides[axis] = tiled.tile[axis];
  TileBounds bounds(body, tiled.varying(), std::move(sides));
  const OpId yes = body.integer(DType::Bool, 1);
  const OpId no = body.integer(DType::Bool, 0);
  TileVisibility visibility{{}, no, no, -HUGE_VAL};
  const auto add_to = [&](OpId& any, OpId flag) {
    any = any == no || any == flag ? flag : body.apply(OpKind::Or, any, flag);
  };
  for (const auto& [sum, product] : tiled.products.sums()) {
    OpId score = product.left;
    // The product rounds a weight anyway.
    if (is_weight && body[score].kind == OpKind::Round && body[score].stored == product.type)
      score = body[score].args[0];
    TileBounds::Bounds shown{yes, yes, kNoOp};
    while (body[score].kind == OpKind::Select) {
      const auto [condition, chosen, otherwise] = body[score].args;
      const bool hides = is_fill(chosen);
      if (!hides && !is_fill(otherwise)) break;
      const TileBounds::Bounds holds = bounds.of_condition(condition);
      shown = bounds.conjunction(shown, hides ? bounds.negated(holds) : holds);
      if (!is_weight)
        visibility.fill = std::max(visibility.fill, body[hides ? chosen : otherwise].real);
      score = hides ? otherwise : chosen;
    }
    visibility.unmasked.push_back(score);
    add_to(visibility.may_show, shown.high);
    add_to(visibility.may_hide, body.apply(OpKind::Not, shown.low));
  }
  return visibility;
}

}  // namespace ferrite::triton
