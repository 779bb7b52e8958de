#include "passes/attention/attention.h"

#include <algorithm>
#include <cmath>

#include "passes/attention/known_values.h"
#include "passes/attention/operands.h"

namespace ferrite::attention {
namespace {

using Kind = Adjustment::Kind;

bool is_scale(const Link& link) { return link.kind <= Kind::Divide; }

// Brings a chain to the form that fused kernels take.
class Arrangement {
 public:
  Arrangement(const Flow& flow, const KnownValues& known, Factors& factors, const Naming& naming,
              const Chain& chain)
      : flow_(flow), known_(known), factors_(factors), naming_(naming), chain_(chain) {}

  Attention result() {
    const DType dtype = flow_.type(chain_.result.value).dtype;
    const Source query = naming_.source_of(chain_.query, dtype, true);
    const Source key = naming_.source_of(chain_.key, dtype, true);
    const Source value = naming_.source_of(chain_.value, dtype);
    choose_axes(key, value);

    found_.has_default_scale = chain_.has_default_scale;
    found_.has_wide_scores = chain_.product != dtype;
    found_.zeroes_empty_rows = chain_.zeroes_empty_rows;
    found_.has_strided_mask = chain_.has_strided_mask;
    found_.query_scale = query.scale;
    found_.key_scale = key.scale;
    found_.dropout = chain_.dropout;
    found_.after_dropout = chain_.after_dropout;
    for (auto link = chain_.links.rbegin(); link != chain_.links.rend(); ++link) take(*link);
    if (chain_.causal)
      found_.adjustments.push_back({Kind::FillWhere, Future{}, -HUGE_VAL, chain_.product});
    if (chain_.sink) found_.sink = std::get<Operand>(operand_of(*chain_.sink));
    require_precision(dtype);

    const Labels result{batch_, heads_, queries_, chain_.value_width};
    found_.query = operand(query, {batch_, heads_, queries_, chain_.key_width});
    found_.key = operand(key, {batch_, key_heads_, chain_.keys, chain_.key_width});
    found_.value = operand(value, {batch_, key_heads_, chain_.keys, chain_.value_width});
    found_.result = {naming_.result().value, dtype,
                     steps_between(factors_, result, naming_.result().labels)};
    for (const Dimension& dimension :
         {batch_, heads_, queries_, chain_.keys, chain_.key_width, chain_.value_width}) {
      found_.sizes.push_back(factors_.size(dimension));
    }
    return found_;
  }

 private:
  // Factors that neither keys nor values vary along are queries, or heads that share a key head.
  void choose_axes(const Source& key, const Source& value) {
    const Dimension rows = factors_.without(
        joined(factors_.flat(chain_.query.labels), factors_.flat(chain_.result.labels)),
        joined(chain_.key_width, chain_.value_width));
    Dimension distinct;
    for (const Factor factor : rows) {
      if (std::ranges::find(distinct, factor) == distinct.end()) distinct.push_back(factor);
    }
    queries_ = factors_.without(
        distinct, joined(factors_.flat(chain_.key.labels), factors_.flat(chain_.value.labels)));
    if (chain_.queries) {
      queries_ = *chain_.queries;
    } else if (!queries_.empty() &&
               factors_.size({queries_.back()}) == factors_.size(chain_.keys)) {
      queries_ = {queries_.back()};  // self-attention, which may be causal
    }
    Dimension others = factors_.without(distinct, queries_);
    if (!others.empty()) batch_ = {others.front()};
    others = factors_.without(others, batch_);
    key_heads_ =
        factors_.common(others, joined(factors_.flat(key.labels), factors_.flat(value.labels)));
    heads_ = joined(key_heads_, factors_.without(others, key_heads_));
  }

  Operand operand(const Source& source, const Labels& labels) const {
    return {source.value, source.dtype, steps_between(factors_, source.labels, labels)};
  }

  Labelled tensor_of(const Link& link, const Argument& argument) const {
    const TensorType* type = type_of(flow_.graph(), reference_in(argument));
    if (type == nullptr) throw Declined{"its scores meet an operand that is no plain tensor"};
    return {reference_in(argument), broadcast_from(link.labels, type->sizes)};
  }

  enum class Region : uint8_t { Whole, Past, Future };

  // The argument's one value over the scores of a region, if that can be proved.
  std::optional<double> constant_of(const Link& link, const Argument& argument,
                                    Region region) const {
    if (reference_in(argument) == kNoValue) return number_in(argument);
    std::map<Factor, Expr> coordinates;
    const Labels axes{queries_, chain_.keys, batch_, heads_};
    for (int axis = 0; axis < axes.size(); ++axis) {
      const Dimension leaves = factors_.leaves(axes[axis]);
      const Shape parts =
          delinearize(Expr::axis(axis, factors_.size(leaves)), factors_.extents(leaves));
      for (size_t i = 0; i < leaves.size(); ++i) coordinates[leaves[i]] = parts[i];
    }
    const Labelled tensor = tensor_of(link, argument);
    Shape index;
    for (const Dimension& dimension : tensor.labels) {
      Shape parts;
      for (const Factor factor : factors_.leaves(dimension)) parts.push_back(coordinates[factor]);
      index.push_back(linearize(parts, factors_.extents(dimension)));
    }
    const Expr lag =
        Expr::axis(0, factors_.size(queries_)) - Expr::axis(1, factors_.size(chain_.keys));
    const Expr fact = region == Region::Past ? lag : -lag - 1;
    return known_.at(tensor.value, index, region == Region::Whole ? 0 : fact,
                     static_cast<int>(axes.size()));
  }

  // Links come last first, so that what will be done to a mask's value is known.
  void take(const Link& link) {
    Adjustment adjustment{.kind = link.kind, .operand = 1.0, .dtype = link.dtype};
    if (is_scale(link)) {
      const std::optional<double> scale = constant_of(link, link.operand, Region::Whole);
      const bool is_plain = scale && std::isnormal(*scale);
      later_scale_ *= is_plain ? std::pow(*scale, link.kind == Kind::Divide ? -1 : 1) : NAN;
      if (scale == 1 && !is_half(link.dtype)) return;
      adjustment.operand = is_plain ? *scale : operand_of(link);
    } else {
      const std::optional<double> number = constant_of(link, link.number, Region::Whole);
      if (!number) throw Declined{"its mask's fill or weight is not a constant"};
      adjustment.number = *number;
      if (link.kind != Kind::Add && !(*number * later_scale_ <= kMaskedOut)) {
        throw Declined{"its mask fills in a value that still has weight"};
      }
      if (!masks_any(link)) {
        ++found_.masks_dropped;
        if (is_half(link.dtype))
          found_.adjustments.push_front({Kind::Multiply, 1.0, 1, link.dtype});
        return;
      }
      if (is_causal(link)) {
        ++found_.masks_dropped;
        const bool adds = link.kind == Kind::Add || link.kind == Kind::AddUnless;
        adjustment = {adds ? Kind::Add : Kind::FillWhere, Future{}, shift_by(link, Region::Future),
                      link.dtype};
      } else {
        adjustment.operand = operand_of(link);
        if (link.kind == Kind::Add) addend_weights_.push_back(*number * later_scale_);
      }
    }
    found_.adjustments.push_front(std::move(adjustment));
  }

  // Fused kernels take their query and their bias in the operands' type.
  void require_precision(DType dtype) const {
    if (found_.adjustments.size() >= fallback::kMostSteps)
      throw Declined{"its scores are changed too many times"};
    for (const Adjustment& adjustment : found_.adjustments) {
      const auto* tensor = std::get_if<Operand>(&adjustment.operand);
      if (adjustment.kind > Kind::Divide && adjustment.dtype == DType::F64 && dtype != DType::F64)
        throw Declined{"its scores are masked in float64, which its values are not in"};
      if (tensor == nullptr || !is_half(dtype)) continue;
      if (adjustment.kind <= Kind::Divide)
        throw Declined{"its scale is a tensor, and the scaled query would be rounded to half"};
      // Where the product is rounded to half, so may the bias be, once its maximum is subtracted.
      const bool is_exact = holds(dtype, tensor->dtype) && addend_weights_ == std::vector{1.0};
      if (adjustment.kind == Kind::Add && found_.has_wide_scores && !is_exact)
        throw Declined{"its bias would be rounded to half, which its scores are not"};
    }
  }

  // What a mask does to the scores of a region: 0 if nothing, NaN if that is not one thing.
  double shift_by(const Link& mask, Region region) const {
    const std::optional<double> value = constant_of(mask, mask.operand, region);
    const std::optional<double> number = constant_of(mask, mask.number, Region::Whole);
    if (!value || !number || (mask.kind != Kind::Add && *number == 0)) return NAN;
    if (mask.kind == Kind::Add) return *value * *number;
    return (*value != 0) == (mask.kind == Kind::FillWhere) ? *number : 0;
  }

  bool masks_any(const Link& link) const {
    return !is_scale(link) && shift_by(link, Region::Whole) != 0;
  }

  // Under another mask a row's earlier keys may be masked too, and then this mask's finite value
  // shows.
  bool is_causal(const Link& mask) const {
    const auto masks = [&](const Link& link) { return masks_any(link); };
    return !chain_.causal && std::ranges::count_if(chain_.links, masks) == 1 &&
           shift_by(mask, Region::Past) == 0 &&
           shift_by(mask, Region::Future) * later_scale_ <= kMaskedOut;
  }

  Adjustment::Value operand_of(const Link& link) const {
    if (reference_in(link.operand) == kNoValue) {
      if (!is_scale(link) || number_in(link.operand)) {
        throw Declined{"its scores meet a number that is no usable scale"};
      }
      if (const auto* real = link.operand.as<Argument::FloatBits>()) return real->bits;
      if (const auto* size = link.operand.as<Expr>()) return *size;
    }
    const Labelled tensor = tensor_of(link, link.operand);
    const Source source = naming_.source_of(tensor, flow_.type(tensor.value).dtype);
    Labels labels{batch_, heads_, queries_, chain_.keys};
    for (Dimension& dimension : labels) {
      if (factors_.common(dimension, factors_.flat(source.labels)).empty()) dimension.clear();
    }
    if (is_scale(link) && !labels.back().empty()) throw Declined{"its scale differs between keys"};
    return operand(source, labels);
  }

  const Flow& flow_;
  const KnownValues& known_;
  Factors& factors_;
  const Naming& naming_;
  const Chain& chain_;
  Dimension batch_, heads_, key_heads_, queries_;
  double later_scale_ = 1;              // NaN if it is not a constant
  std::vector<double> addend_weights_;  // with the later scales
  Attention found_;
};

}  // namespace

Findings find_attention(const Graph& graph, Names names) {
  const Flow flow(graph);
  const KnownValues known(graph);
  Findings findings;
  for (const Node& node : graph.nodes) {
    const bool is_direct = is_one_of(node, {"scaled_dot_product_attention"});
    if (!is_direct && !is_one_of(node, {"_softmax", "_safe_softmax"})) continue;
    try {
      Factors factors;
      const std::optional<Chain> chain =
          (is_direct ? chain_of_direct_call : chain_around_softmax)(flow, node, factors);
      if (!chain) continue;
      const Naming naming(flow, factors, names, chain->result);
      findings.found.push_back(Arrangement(flow, known, factors, naming, *chain).result());
      findings.found.back().is_direct = is_direct;
      for (const ValueId id : naming.superseded()) names.erase(id);
    } catch (const Declined& declined) {
      if (!is_direct) findings.declined.push_back(declined.reason);
    }
  }
  return findings;
}

}  // namespace ferrite::attention
