#include "codegen/tiled_attention.h"

#include "codegen/nest_part.h"
#include "codegen/tile_bounds.h"

namespace ferrite {
namespace {

// Weights are rounded to a half type, which hides the error of the faster forms.
Op relaxed_form(Op op, Body& body) {
  if (op.dtype != DType::F32) return op;
  if (op.kind == OpKind::Div && body[op.args[1]].kind == OpKind::Constant) {
    const double inverse = 1 / body[op.args[1]].real;
    if (std::isnormal(static_cast<float>(inverse)))
      return {.kind = OpKind::Mul, .args = {op.args[0], body.constant(op.dtype, inverse), kNoOp}};
  }
  op.relaxed |= op.kind == OpKind::Div || op.kind == OpKind::Exp || op.kind == OpKind::Tanh;
  return op;
}

}  // namespace

TiledAttention::TiledAttention(const LoopNest& whole, int tile_rows, int tile_keys)
    : row_tile(whole.outer_rank - 2),
      row(row_tile + 1),
      width(row_tile + 2),
      key_tile(row_tile + 3),
      key(row_tile + 4),
      depth(row_tile + 5),
      rows(whole.extents[row_tile]),
      keys(whole.inner()[0]) {
  nest.extents.assign(whole.extents.begin(), whole.extents.begin() + row_tile);
  nest.extents.insert(nest.extents.end(),
                      {ceil_div(rows, tile_rows), tile_rows, whole.outer().back(),
                       ceil_div(keys, tile_keys), tile_keys, whole.extents.back()});
  nest.outer_rank = key_tile;
  cut(whole);
  contracts = ops_where(nest.body, [&](OpId id) { return nest.body[id].kind == OpKind::Contract; });
  sums = ops_where(nest.body, [&](OpId id) {
    return nest.body[id].kind == OpKind::Attend || nest.body[id].kind == OpKind::Weigh;
  });
  find_masks();
}

void TiledAttention::cut(const LoopNest& whole) {
  const std::vector<Expr> axes = nest.axes();
  std::vector<Expr> positions(axes.begin(), axes.begin() + row_tile);
  positions.insert(positions.end(), {axes[row_tile] * nest.extents[row] + axes[row], axes[width],
                                     axes[key_tile] * nest.extents[key] + axes[key], axes[depth]});
  const std::vector<bool> follows = following_products(whole.body);
  const std::vector<Placement> placements = place(whole);
  Copier copier(whole.body, std::move(positions));
  for (OpId id = 0; id < whole.body.size(); ++id) {
    Op op = copier.translate(id);
    if (follows[id] && placements[id].pass == 0) op = relaxed_form(std::move(op), nest.body);
    // The product rounds a weight anyway.
    if (op.kind == OpKind::Weigh && nest.body[op.args[0]].kind == OpKind::Round &&
        nest.body[op.args[0]].stored == op.stored) {
      op.args[0] = nest.body[op.args[0]].args[0];
    }
    copier.bind(id, nest.body.add(std::move(op)));
  }
}

void TiledAttention::find_masks() {
  Body& body = nest.body;
  masks = add_score_masks(body, sums, false);
  std::vector<Placement> placements = place(nest);
  const std::vector<bool> decides = needed_by(body, {masks.is_shown});
  // As a BlockMask is. The program has then made its own survey.
  const bool has_table = !ops_where(body, [&](OpId id) {
                            const uint64_t axes = placements[id].axes;
                            return decides[id] && body[id].kind == OpKind::Load &&
                                   (axes & (bit(row) | bit(key))) == 0 && (axes & bit(key_tile)) != 0;
                          }).empty();
  if (!has_table) {
    masks = add_score_masks(body, sums, true);
    placements = place(nest);
  }
  std::vector<uint64_t> varying;
  varying.reserve(placements.size());
  for (const Placement& placement : placements) varying.push_back(placement.axes);
  Expr surveys = 1;
  for (int axis = 0; axis < row_tile; ++axis) {
    if (((varying[masks.is_shown] | varying[masks.is_clear]) & bit(axis)) != 0)
      surveys = surveys * nest.extents[axis];
  }
  const auto side = [&](int axis) {
    return std::pair{axis, static_cast<int>(nest.extents[axis].constant())};
  };
  TileBounds bounds(body, std::move(varying), {side(row), side(key)});
  may_show = bounds.of_condition(masks.is_shown).high;
  is_all_clear = bounds.of_condition(masks.is_clear).low;
  wants_survey = bounds.has_guessed() && !has_table && surveys != product(batch());
}

}  // namespace ferrite
