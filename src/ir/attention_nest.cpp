#include "ir/attention_nest.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "support/error.h"

namespace ferrite {
namespace {

class VisibilityFinder {
 public:
  VisibilityFinder(Body& body, OpId product) : body_(body), follows_product_(body.size()) {
    follows_product_[product] = true;
    for (OpId id = product + 1; id < body.size(); ++id) {
      for (const OpId input : body[id].inputs())
        follows_product_[id] = follows_product_[id] || follows_product_[input];
    }
  }

  Visibility find(OpId score) {
    const OpId is_visible = visible(score);
    return {is_visible, is_exact_};
  }

 private:
  OpId always(bool is_visible = true) { return body_.integer(DType::Bool, is_visible ? 1 : 0); }

  bool is_always(OpId id, bool is_visible) { return id == always(is_visible); }

  OpId visible(OpId id) {
    if (!found_.contains(id)) {
      const OpId made = visible_anew(id);
      found_[id] = made;
    }
    return found_[id];
  }

  // Whether it is a conversion that leaves a masked score masked, as one to fp8 need not.
  bool keeps_masking(const Op& op) const {
    return (op.kind == OpKind::Round && is_half(op.stored)) ||
           (op.kind == OpKind::Cast && is_float(body_[op.args[0]].dtype));
  }

  OpId visible_anew(OpId id) {
    const Op op = body_[id];
    const auto [a, b, c] = op.args;
    if (op.kind == OpKind::Constant) {
      const bool is_masked = op.real <= masked_score(op.dtype);
      is_exact_ &= !is_masked || std::isinf(op.real);
      return always(!is_masked);
    }
    if (op.kind == OpKind::Select && !follows_product_[a]) return selected(a, b, c);
    if (keeps_masking(op)) return visible(a);
    // A mask is loaded. What is computed, such as ALiBi's bias, is not worth testing.
    if (op.kind == OpKind::Load && !follows_product_[id]) {
      is_exact_ = false;
      return is_unmasked(id);
    }
    if (op.kind != OpKind::Add) return always();
    const OpId first = visible(a), second = visible(b);
    if (is_always(first, true) && is_always(second, true)) return always();
    return is_unmasked(addend(id));  // as one term may undo another
  }

  // What a score adds to its function of the product.
  OpId addend(OpId id) {
    if (!follows_product_[id]) return id;
    if (addends_.contains(id)) return addends_[id];
    const Op op = body_[id];
    const auto [a, b, c] = op.args;
    OpId made = body_.constant(op.dtype, 0);
    if (op.kind == OpKind::Add || (op.kind == OpKind::Select && !follows_product_[a])) {
      Op copy = op;
      for (OpId& arg : copy.args) arg = arg == kNoOp ? kNoOp : addend(arg);
      made = body_.add(std::move(copy));
    } else if (keeps_masking(op)) {
      made = body_.cast(addend(a), op.dtype);
    }
    return addends_[id] = made;
  }

  OpId selected(OpId condition, OpId chosen, OpId otherwise) {
    const OpId first = visible(chosen), second = visible(otherwise);
    if (is_always(second, false)) return body_.apply(OpKind::And, condition, first);
    if (is_always(first, false))
      return body_.apply(OpKind::And, body_.apply(OpKind::Not, condition), second);
    return body_.apply(OpKind::Select, condition, first, second);
  }

  OpId is_unmasked(OpId id) {
    const DType type = body_[id].dtype;
    const OpId limit = body_.constant(type, masked_score(type));
    return body_.apply(OpKind::Not, body_.apply(OpKind::Le, id, limit));
  }

  Body& body_;
  std::vector<bool> follows_product_;
  std::map<OpId, OpId> found_, addends_;
  bool is_exact_ = true;
};

}  // namespace

AttentionNest::AttentionNest(const LoopNest& nest)
    : width_axis(nest.outer_rank - 1), key_axis(nest.outer_rank), depth_axis(nest.outer_rank + 1) {
  const Body& body = nest.body;
  for (OpId id = 0; id < body.size(); ++id) {
    if (body[id].kind == OpKind::Attend || body[id].kind == OpKind::Weigh) attend = id;
    if (body[id].kind == OpKind::Contract) (product == kNoOp ? product : second_product) = id;
  }
  FERRITE_ASSERT(attend != kNoOp && nest.inner().size() == 2);
  score = body[attend].args[0];
  value = body[attend].args[1];
  query = body[product].args[0];
  key = body[product].args[1];
  const std::vector<Placement> placements = place(nest);
  const uint64_t others = nest.outer_mask() & ~(uint64_t{1} << width_axis);
  batch_axes = others & (placements[key].axes | placements[value].axes);
  if (second_product != kNoOp) batch_axes |= others & placements[body[second_product].args[1]].axes;
  row_axes = others & ~batch_axes;
}

AttentionProblem attention_problem_of(const LoopNest& nest) {
  const DType type = std::ranges::find(nest.body, OpKind::Contract, &Op::kind)->stored;
  return {type, nest.outer_rank > 1 ? nest.extents[nest.outer_rank - 2] : 1, nest.inner()[0],
          max(nest.extents.back(), nest.outer().back())};
}

bool has_dropout(const LoopNest& nest) {
  return std::ranges::any_of(
      nest.body, [](const Op& op) { return op.kind == OpKind::Attend && op.mask != kNoOp; });
}

UnpaddedFactor unpadded_factor(const LoopNest& nest, OpId factor, int element_axis) {
  const Body& body = nest.body;
  const auto [is_inside, value, zero] = body[factor].args;
  if (body[factor].kind == OpKind::Select && body[is_inside].kind == OpKind::Inside &&
      body[zero].kind == OpKind::Constant && body[zero].real == 0) {
    const Expr last = body[is_inside].index[0] + nest.axes()[element_axis];
    if (last.is_constant()) return {value, last.constant() + 1};
  }
  return {factor, nest.extents[element_axis].constant()};
}

std::vector<bool> following_products(const Body& body) {
  std::vector<bool> follows(body.size());
  for (OpId id = 0; id < body.size(); ++id) {
    follows[id] =
        body[id].kind == OpKind::Contract ||
        std::ranges::any_of(body[id].inputs(), [&](OpId input) { return follows[input]; });
  }
  return follows;
}

Visibility add_visibility(Body& body, OpId score, OpId product) {
  return VisibilityFinder(body, product).find(score);
}

}  // namespace ferrite
