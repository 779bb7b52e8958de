#include "codegen/score_masks.h"

#include <algorithm>
#include <map>

#include "ir/attention_nest.h"

namespace ferrite {
namespace {

class MaskFinder {
 public:
  MaskFinder(Body& body, bool trusts_loads)
      : body_(body),
        follows_(following_products(body)),
        trusts_loads_(trusts_loads),
        has_softmax_(body.has(OpKind::Attend)),
        yes_(body.integer(DType::Bool, 1)),
        masks_{.is_clear = yes_} {}

  ScoreMasks find(const std::vector<OpId>& sums) {
    for (const OpId sum : sums) {
      const OpId term = body_[sum].args[0];
      masks_.unmasked.push_back(unmasked(term));
      const OpId shown = has_softmax_ ? has_weight(term) : may_be_nonzero(term);
      masks_.is_shown = masks_.is_shown == kNoOp ? shown : either(masks_.is_shown, shown);
    }
    return masks_;
  }

 private:
  // A choice between a value and a constant, by a condition that needs no product.
  struct Choice {
    OpId is_kept, value;
    double otherwise;
  };

  OpId either(OpId a, OpId b) {
    if (a == b || a == yes_ || b == yes_) return a == b ? a : yes_;
    return body_.apply(OpKind::Or, a, b);
  }

  bool is_zero(OpId id) const { return body_[id].kind == OpKind::Constant && body_[id].real == 0; }
  bool is_fill(OpId id) const {
    return body_[id].kind == OpKind::Constant && body_[id].real <= kGreatestFill;
  }

  OpId unrounded(OpId id) const {
    while (body_[id].kind == OpKind::Round) id = body_[id].args[0];
    return id;
  }

  std::optional<Choice> choice_at(OpId id, bool may_be_zero) {
    const auto [condition, chosen, otherwise] = body_[id].args;
    if (body_[id].kind != OpKind::Select || follows_[condition]) return std::nullopt;
    const auto hides = [&](OpId x) { return is_fill(x) || (may_be_zero && is_zero(x)); };
    if (hides(otherwise)) return Choice{condition, chosen, body_[otherwise].real};
    if (!hides(chosen)) return std::nullopt;
    return Choice{body_.apply(OpKind::Not, condition), otherwise, body_[chosen].real};
  }

  bool is_loaded(OpId id) const {
    const Op& op = body_[unrounded(id)];
    if (op.kind != OpKind::Select) return op.kind == OpKind::Load;
    const auto is_arm = [&](int arm, int other) {
      return body_[op.args[other]].kind == OpKind::Constant && is_loaded(op.args[arm]);
    };
    return is_arm(1, 2) || is_arm(2, 1);
  }

  struct AddedMask {
    OpId scores, is_shown, is_clear;
    OpId bias;  // that is added where it is clear, if any
    double fill;
  };

  std::optional<AddedMask> added_mask_at(OpId id) {
    const auto [a, b, c] = body_[id].args;
    if (body_[id].kind != OpKind::Add || follows_[a] == follows_[b]) return std::nullopt;
    const OpId scores = follows_[a] ? a : b, mask = follows_[a] ? b : a;
    const DType type = body_[id].dtype;
    const double limit = masked_score(type);
    if (const auto choice = choice_at(mask, false); choice) {
      const bool hides = choice->otherwise <= limit;
      return AddedMask{scores, hides ? choice->is_kept : yes_, choice->is_kept,
                       is_zero(choice->value) ? kNoOp : choice->value,
                       hides ? choice->otherwise / 2 : -HUGE_VAL};
    }
    if (!trusts_loads_ || !is_loaded(mask)) return std::nullopt;
    const OpId is_hidden = body_.apply(OpKind::Le, mask, body_.constant(type, limit));
    return AddedMask{scores, body_.apply(OpKind::Not, is_hidden),
                     body_.apply(OpKind::Eq, mask, body_.constant(type, 0)), kNoOp, limit / 2};
  }

  OpId unmasked(OpId id) {
    if (id == kNoOp || !follows_[id] || body_[id].kind == OpKind::Contract) return id;
    if (const auto known = unmasked_.find(id); known != unmasked_.end()) return known->second;
    const auto where = [&](OpId is_clear, OpId value, OpId bias = kNoOp) {
      masks_.is_clear = body_.both(masks_.is_clear, is_clear);
      const OpId made = unmasked(value);
      return unmasked_[id] = bias == kNoOp ? made : body_.apply(OpKind::Add, made, bias);
    };
    if (const auto choice = choice_at(id, !has_softmax_))
      return where(choice->is_kept, choice->value);
    if (const auto mask = added_mask_at(id)) return where(mask->is_clear, mask->scores, mask->bias);
    Op copy = body_[id];
    for (OpId& arg : copy.args) arg = unmasked(arg);
    return unmasked_[id] = body_.add(std::move(copy));
  }

  // Only the last masks count, as other work may undo one.
  OpId has_weight(OpId score) {
    score = unrounded(score);
    if (const auto choice = choice_at(score, false)) {
      // Rounding may have raised the fill a little.
      masks_.fill = std::max(masks_.fill, choice->otherwise * 0.99);
      return body_.both(choice->is_kept, has_weight(choice->value));
    }
    const auto mask = added_mask_at(score);
    if (!mask) return yes_;
    masks_.fill = std::max(masks_.fill, mask->fill);
    return mask->is_shown;
  }

  // A zero stays one, but for a NaN that comes from what the mask excludes.
  OpId may_be_nonzero(OpId id) {
    if (!follows_[id]) return yes_;
    if (const auto known = nonzero_.find(id); known != nonzero_.end()) return known->second;
    const auto [a, b, c] = body_[id].args;
    const OpKind kind = body_[id].kind;
    OpId made = yes_;
    if (const auto choice = choice_at(id, true); choice && choice->otherwise == 0) {
      made = body_.both(choice->is_kept, may_be_nonzero(choice->value));
    } else if (kind == OpKind::Mul) {
      const OpId first = may_be_nonzero(a);
      made = body_.both(first, may_be_nonzero(b));
    } else if (kind == OpKind::Round || kind == OpKind::Neg || kind == OpKind::Div) {
      made = may_be_nonzero(a);
    }
    return nonzero_[id] = made;
  }

  Body& body_;
  std::vector<bool> follows_;
  bool trusts_loads_, has_softmax_;
  OpId yes_;
  ScoreMasks masks_;
  std::map<OpId, OpId> unmasked_, nonzero_;
};

}  // namespace

ScoreMasks add_score_masks(Body& body, const std::vector<OpId>& sums, bool trusts_loads) {
  return MaskFinder(body, trusts_loads).find(sums);
}

}  // namespace ferrite
