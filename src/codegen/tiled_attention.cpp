#include "codegen/tiled_attention.h"

#include "codegen/nest_part.h"
#include "ir/attention_nest.h"
#include "sym/polynomial.h"

namespace ferrite {
namespace {

// Weights are rounded to a half type, which hides the error of the faster forms.
Op relaxed_form(Op op, Body& body) {
  if (op.dtype != DType::F32) return op;
  const auto is_number = [&](OpId id) { return body[id].kind == OpKind::Constant; };
  if ((op.kind == OpKind::Div || op.kind == OpKind::Mul) && is_number(op.args[1])) {
    OpId scaled = op.args[0];
    double factor = op.kind == OpKind::Div ? 1 / body[op.args[1]].real : body[op.args[1]].real;
    // Two factors become one unless the first could make the product overflow.
    if (const Op& before = body[scaled]; before.kind == OpKind::Mul && is_number(before.args[1]) &&
                                         std::abs(body[before.args[1]].real) <= 1) {
      factor *= body[before.args[1]].real;
      scaled = before.args[0];
    }
    if (std::isnormal(static_cast<float>(factor)))
      return {.kind = OpKind::Mul, .args = {scaled, body.constant(op.dtype, factor), kNoOp}};
  }
  op.relaxed |= op.kind == OpKind::Div || op.kind == OpKind::Exp || op.kind == OpKind::Tanh;
  return op;
}

// A constant factor of each weight is applied once, to their sum. That needs the range of bf16.
// kNoOp for any other operation.
OpId with_factor_outside(Op op, Body& body) {
  if (op.kind != OpKind::Weigh || op.stored != DType::BF16) return kNoOp;
  const auto is_number = [&](OpId id) { return body[id].kind == OpKind::Constant; };
  const Op last = body[op.args[0]];
  const bool is_masked =
      last.kind == OpKind::Select && is_number(last.args[2]) && body[last.args[2]].real == 0;
  const Op scaling = is_masked ? body[last.args[1]] : last;
  if (scaling.kind != OpKind::Mul || !is_number(scaling.args[1])) return kNoOp;
  const double size = std::abs(body[scaling.args[1]].real);
  if (!(size > 1e-4 && size < 1e4)) return kNoOp;
  op.args[0] = is_masked ? body.apply(OpKind::Select, last.args[0], scaling.args[0], last.args[2])
                         : scaling.args[0];
  return body.apply(OpKind::Mul, body.add(std::move(op)), scaling.args[1]);
}

// Empty for a fraction, which may be subnormal.
std::optional<double> rounded_to(DType half, double value) {
  if (value == 0 || !std::isfinite(value)) return value;
  const int digits = half == DType::BF16 ? 8 : 11, exponent = std::ilogb(value) + 1;
  if (exponent < 0) return std::nullopt;
  const double nearest =
      std::ldexp(std::nearbyint(std::ldexp(value, digits - exponent)), exponent - digits);
  return std::abs(nearest) <= info_of(half).most ? nearest : std::copysign(HUGE_VAL, value);
}

// An added mask chooses between a value and a constant fill. This brings its condition out of what
// rounds the mask or tests it. kNoOp for any other operation.
OpId through_added_mask(Op op, Body& body) {
  if (op.kind != OpKind::Round && op.kind != OpKind::Le) return kNoOp;
  const auto is_number = [&](OpId id) {
    return body[id].kind == OpKind::Constant && is_float(body[id].dtype);
  };
  const OpId operand = op.args[0];
  const Op mask = body[operand];
  if (op.kind == OpKind::Le && !is_number(op.args[1])) return kNoOp;
  if (is_number(operand) && op.kind == OpKind::Le)
    return body.integer(DType::Bool, mask.real <= body[op.args[1]].real ? 1 : 0);
  if (is_number(operand)) {
    const std::optional<double> rounded = rounded_to(op.stored, mask.real);
    return rounded ? body.constant(op.dtype, *rounded) : kNoOp;
  }
  if (mask.kind != OpKind::Select || !(is_number(mask.args[1]) || is_number(mask.args[2])))
    return kNoOp;
  const auto applied_to = [&](OpId arm) {
    op.args[0] = arm;
    const OpId known = is_number(arm) ? through_added_mask(op, body) : kNoOp;
    return known != kNoOp ? known : body.add(op);
  };
  const OpId chosen = applied_to(mask.args[1]), otherwise = applied_to(mask.args[2]);
  return body.apply(OpKind::Select, mask.args[0], chosen, otherwise);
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
    if (op.kind == OpKind::Weigh) {
      const Op& weight = whole.body[whole.body[id].args[0]];
      if (weight.kind == OpKind::Round && weight.stored == op.stored)
        op.args[0] = copier[weight.args[0]];
    }
    OpId known = with_factor_outside(op, nest.body);
    if (known == kNoOp) known = through_added_mask(op, nest.body);
    copier.bind(id, known != kNoOp ? known : nest.body.add(std::move(op)));
  }
}

TileBounds TiledAttention::bounds_in(Body& body, TileBounds::Lines lines) const {
  std::vector<uint64_t> varying;
  for (const Placement& placement : place(nest)) varying.push_back(placement.axes);
  const auto side = [&](int axis) {
    return std::pair{axis, static_cast<int>(nest.extents[axis].constant())};
  };
  return {body, std::move(varying), {side(row), side(key)}, lines};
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
                                   (axes & (bit(row) | bit(key))) == 0 &&
                                   (axes & bit(key_tile)) != 0;
                          }).empty();
  if (!has_table) {
    masks = add_score_masks(body, sums, true);
    placements = place(nest);
  }
  const uint64_t varying = placements[masks.is_shown].axes | placements[masks.is_clear].axes;
  Expr surveys = 1;
  for (int axis = 0; axis < row_tile; ++axis) {
    if ((varying & bit(axis)) != 0) surveys = surveys * nest.extents[axis];
  }
  // A mask that no heads share is worth surveying only if that neither reads nor draws for each
  // score.
  const std::vector<bool> in_masks = needed_by(body, {masks.is_shown, masks.is_clear});
  const bool is_cheap = ops_where(body, [&](OpId id) {
                          const Op& op = body[id];
                          return in_masks[id] &&
                                 (op.kind == OpKind::Load || op.kind == OpKind::Random) &&
                                 op.index[0].uses_axis(row) && op.index[0].uses_axis(key) &&
                                 stride_of(op.index[0], key);
                        }).empty();
  TileBounds bounds = bounds_in(body, TileBounds::Lines::ByArithmetic);
  may_show = bounds.of_condition(masks.is_shown).high;
  is_all_clear = bounds.of_condition(masks.is_clear).low;
  wants_survey = bounds.has_guessed() && !has_table && (surveys != product(batch()) || is_cheap);
}

}  // namespace ferrite
