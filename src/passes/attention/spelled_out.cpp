// Walks from a softmax up to the contraction that makes its scores, and down to the next one.
#include <algorithm>
#include <utility>

#include "ir/matmul.h"
#include "passes/attention/chain.h"

namespace ferrite::attention {
namespace {

using Kind = Adjustment::Kind;

// The most nodes that a walk visits, dead ends included.
constexpr int kMostSteps = 256;

// A matmul whose operands and result are labelled as [batch, rows, columns].
struct Contraction : Matmul {
  bool is_batched = false;

  static std::optional<Contraction> of(const Node& node, const Graph& graph) {
    const std::optional<Matmul> matmul = Matmul::of(node, graph);
    if (!matmul || (matmul->kind != Kind::Plain && matmul->kind != Kind::Adding)) return {};
    return Contraction{*matmul, graph.type_of(matmul->result).rank() == 3};
  }

  Labels padded(Labels labels) const {
    if (!is_batched) labels.insert(labels.begin(), Dimension{});
    return labels;
  }
  Labelled labelled(ValueId value, Labels padded) const {
    if (!is_batched) padded.erase(padded.begin());
    return {value, std::move(padded)};
  }
};

// Part of the way up: what lies between `scores` and the softmax.
struct Ascent {
  Labelled scores;
  std::vector<Link> links{};  // the last applied first
  std::vector<DType> dtypes{};
  const char* reason_to_decline = nullptr;
  size_t allowed_readers = 1;
  bool subtracts_maximum = false;
  Contraction product{};  // at the top: what gives `scores`
};

Link rounding(const Labels& labels, DType dtype) {
  return {Kind::Multiply, {1.0}, labels, {}, dtype};
}

class Walk {
 public:
  Walk(const Flow& flow, Factors& factors) : flow_(flow), factors_(factors) {}

  std::optional<Chain> around(const Node& softmax) {
    const TensorType* type = type_of(flow_.graph(), softmax.results[0]);
    if (type == nullptr || type->elements() == 0) return std::nullopt;
    const std::optional<int> dim = dimension_in(softmax["dim"], type->rank());
    if (!dim) return std::nullopt;
    const Node* const slice = slice_after(softmax, *dim);
    const ValueId weights = (slice != nullptr ? *slice : softmax).results[0];
    const Labels labels = factors_.add(flow_.type(weights).sizes);
    chain_.keys = labels[*dim];
    Labelled scores{reference_in(softmax["self"]), labels};
    if (slice != nullptr && !take_sink(scores, *slice, *dim)) return std::nullopt;
    const std::optional<Ascent> ascent = climb({scores});
    if (!ascent) return std::nullopt;
    dtypes_.insert(dtypes_.end(), ascent->dtypes.begin(), ascent->dtypes.end());
    if (!descend({weights, labels})) return std::nullopt;
    if (ascent->reason_to_decline != nullptr) throw Declined{ascent->reason_to_decline};
    take_scores(*ascent);
    chain_.zeroes_empty_rows = is_one_of(softmax, {"_safe_softmax"}) && !ascent->subtracts_maximum;
    const DType dtype = flow_.type(chain_.value.value).dtype;
    if (!std::ranges::all_of(dtypes_, [&](DType met) { return holds(met, dtype); })) {
      throw Declined{"its scores are rounded to a narrower type than its values have"};
    }
    return chain_;
  }

 private:
  // The node that leaves out one of a softmax's weights, if all their readers go through it.
  const Node* slice_after(const Node& softmax, int dim) {
    const TensorType& whole = flow_.type(softmax.results[0]);
    std::vector<DType> met{whole.dtype};
    const Node* node = flow_.sole_reader(softmax.results[0]);
    for (; node != nullptr && flow_.is_cast(*node); node = flow_.sole_reader(node->results[0]))
      met.push_back(flow_.type(node->results[0]).dtype);
    if (node == nullptr || !is_one_of(*node, {"slice"}) || number_in((*node)["step"]) != 1 ||
        whole.sizes[dim] == 1 || flow_.type(node->results[0]).sizes[dim] != whole.sizes[dim] - 1) {
      return nullptr;
    }
    dtypes_ = met;
    return node;
  }

  // The weight that is left out must be of a score that was joined to the others. Moves `scores` up
  // to those.
  bool take_sink(Labelled& scores, const Node& slice, int dim) {
    for (size_t allowed_readers = 1;;) {
      const Node* const node = flow_.producer(scores.value);
      if (node == nullptr || flow_.readers(scores.value).size() > allowed_readers) return false;
      dtypes_.push_back(flow_.type(scores.value).dtype);
      if (is_one_of(*node, {"cat"})) {
        const std::vector<ValueId> parts = references_in({(*node)["tensors"]});
        const std::optional<double> start =
            slice["start"].is_none() ? 0 : number_in(slice["start"]);
        if (parts.size() != 2 || (start != 0 && start != 1)) return false;
        const int side = start == 0 ? 1 : 0;
        const TensorType &sink = flow_.type(parts[side]), &rest = flow_.type(parts[1 - side]);
        if (rest.sizes != flow_.type(slice.results[0]).sizes || sink.rank() != rest.rank() ||
            sink.sizes[dim] != 1 || !is_float(sink.dtype)) {
          return false;
        }
        const auto& arguments = std::get<Argument::List>((*node)["tensors"].content);
        chain_.sink = Link{Kind::Add, arguments[side], scores.labels};
        scores.value = parts[1 - side];
        return true;
      }
      allowed_readers = subtracts_row_maximum(*node, {scores}) ? 2 : 1;
      if (allowed_readers == 1 && !flow_.is_cast(*node)) return false;
      scores.value = reference_in((*node)["self"]);
    }
  }

  std::optional<Ascent> climb(Ascent here) {
    const Node* node = flow_.producer(here.scores.value);
    const TensorType* type = type_of(flow_.graph(), here.scores.value);
    if (node == nullptr || type == nullptr || !is_float(type->dtype) || ++steps_ > kMostSteps) {
      return std::nullopt;
    }
    here.dtypes.push_back(type->dtype);
    if (flow_.readers(here.scores.value).size() > std::exchange(here.allowed_readers, 1)) {
      here.reason_to_decline = "its scores are used elsewhere";
    }
    if (const std::optional<Contraction> product = Contraction::of(*node, flow_.graph())) {
      here.product = *product;
      return here;
    }
    std::optional<Ascent> best;
    for (Ascent& way : ways_up(*node, here)) {
      const TensorType* earlier = type_of(flow_.graph(), way.scores.value);
      if (earlier == nullptr || earlier->elements() != type->elements()) continue;
      std::optional<Ascent> found = climb(std::move(way));
      if (found && found->reason_to_decline == nullptr) return found;
      if (!best) best = std::move(found);
    }
    return best;
  }

  // Either operand of a sum or a product may be the scores.
  std::vector<Ascent> ways_up(const Node& node, const Ascent& here) {
    std::vector<Ascent> ways;
    const auto way = [&](std::string_view scores, std::vector<Link> links) {
      const TensorType* type = type_of(flow_.graph(), reference_in(node[scores]));
      if (type == nullptr) return;
      Ascent& next = ways.emplace_back(here);
      next.scores = {reference_in(node[scores]), broadcast_from(here.scores.labels, type->sizes)};
      for (Link& link : links) {
        link.labels = here.scores.labels;
        link.dtype = here.dtypes.back();
        next.links.push_back(std::move(link));
      }
    };
    if (const auto labels = labels_before(flow_.graph(), node, here.scores.labels, factors_)) {
      ways.emplace_back(here).scores = {reference_in(node["self"]), *labels};
    } else if (flow_.is_cast(node)) {
      way("self", {});
      if (!holds(here.dtypes.back(), flow_.type(reference_in(node["self"])).dtype))
        ways.back().links.push_back(rounding(here.scores.labels, here.dtypes.back()));
    } else if (is_one_of(node, {"neg"})) {
      way("self", {{Kind::Multiply, {-1.0}}});
    } else if (is_one_of(node, {"mul"})) {
      way("self", {{Kind::Multiply, node["other"]}});
      way("other", {{Kind::Multiply, node["self"]}});
    } else if (is_one_of(node, {"div"}) && node["rounding_mode"].is_none()) {
      way("self", {{Kind::Divide, node["other"]}});
    } else if (subtracts_row_maximum(node, here)) {
      way("self", {});
      ways.back().allowed_readers = 2;
      ways.back().subtracts_maximum = true;
    } else if (is_one_of(node, {"add", "sub"}) && number_in(node["alpha"])) {
      const Argument weight{*number_in(node["alpha"]) * (is_one_of(node, {"sub"}) ? -1 : 1)};
      way("self", {{Kind::Add, node["other"], {}, weight}});
      way("other", {{Kind::Add, node["self"]}, {Kind::Multiply, weight}});
    } else if (is_one_of(node, {"masked_fill"})) {
      way("self", {{Kind::FillWhere, node["mask"], {}, node["value"]}});
    } else if (node.op == "aten.where.self") {
      way("self", {{Kind::FillUnless, node["condition"], {}, node["other"]}});
      way("other", {{Kind::FillWhere, node["condition"], {}, node["self"]}});
    }
    return ways;
  }

  // x - max(x) just before a softmax changes nothing.
  bool subtracts_row_maximum(const Node& node, const Ascent& here) const {
    if (!is_one_of(node, {"sub"}) || !here.links.empty() || number_in(node["alpha"]) != 1) {
      return false;
    }
    ValueId value = reference_in(node["other"]);
    const TensorType* type = type_of(flow_.graph(), value);
    if (type == nullptr) return false;
    const Labels labels = broadcast_from(here.scores.labels, type->sizes);
    if (!factors_.same_set(factors_.without(factors_.flat(here.scores.labels), chain_.keys),
                           factors_.flat(labels))) {
      return false;
    }
    bool reduced = false;
    while (value != reference_in(node["self"])) {
      const Node* producer = flow_.producer(value);
      if (producer == nullptr || flow_.readers(value).size() != 1) return false;
      const bool reduces = is_one_of(*producer, {"amax"}) ||
                           (producer->op == "aten.max.dim" && value == producer->results[0] &&
                            flow_.readers(producer->results[1]).empty());
      if (!reduces && !is_one_of(*producer, {"detach", "alias"})) return false;
      if (reduces && (*producer)["keepdim"] != Argument{true}) return false;
      reduced |= reduces;
      value = reference_in((*producer)["self"]);
    }
    return reduced;
  }

  void take_scores(const Ascent& ascent) {
    const Node& node = *flow_.producer(ascent.scores.value);
    const Contraction& product = ascent.product;
    const Labels& labels = ascent.scores.labels;
    const DType dtype = chain_.product = ascent.dtypes.back();
    if (product.bias != kNoValue) {
      chain_.links.push_back({Kind::Multiply, node["alpha"], labels, {}, computed(dtype)});
      if (number_in(node["beta"]) != 0) {
        chain_.links.push_back({Kind::Add, node["self"], labels, node["beta"], dtype});
      }
    }
    chain_.links.push_back(rounding(labels, dtype));
    chain_.links.insert(chain_.links.end(), ascent.links.rbegin(), ascent.links.rend());

    const Labels scores = product.padded(ascent.scores.labels);
    chain_.key_width = factors_.add(flow_.type(product.a).sizes.back());
    chain_.query = product.labelled(product.a, {scores[0], scores[1], chain_.key_width});
    chain_.key = product.labelled(product.b, {scores[0], chain_.key_width, scores[2]});
    if (factors_.same_set(chain_.keys, scores[2])) return;
    if (!factors_.same_set(chain_.keys, scores[1]))
      throw Declined{"its softmax is not over the keys"};
    std::swap(chain_.query, chain_.key);
  }

  // Walks down from the weights. Returns false if no way leads to a contraction.
  bool descend(const Labelled& weights, bool shared = false) {
    const std::vector<const Node*>& readers = flow_.readers(weights.value);
    shared |= readers.size() > 1;
    dtypes_.push_back(flow_.type(weights.value).dtype);
    return std::ranges::any_of(readers, [&](const Node* node) {
      if (node == nullptr || ++steps_ > kMostSteps) return false;
      const std::optional<Contraction> product = Contraction::of(*node, flow_.graph());
      if (product && product->bias == kNoValue) {
        if (shared) throw Declined{"its weights are used elsewhere"};
        take_values(*product, weights);
        return true;
      }
      std::optional<Labels> labels = labels_after(flow_.graph(), *node, weights.labels, factors_);
      if (flow_.is_cast(*node) || take_dropout(*node)) labels = weights.labels;
      return labels && descend({node->results[0], *labels}, shared);
    });
  }

  bool take_dropout(const Node& node) {
    const std::optional<double> rate = number_in(node["p"]);
    if (!is_one_of(node, {"native_dropout"}) || node["train"] == Argument{false} || !rate ||
        *rate >= 1 || chain_.after_dropout != kNoValue || !flow_.readers(node.results[1]).empty()) {
      return false;
    }
    chain_.dropout = *rate;
    chain_.after_dropout = node.results[0];
    return true;
  }

  void take_values(const Contraction& product, const Labelled& weights) {
    const Labels given = product.padded(weights.labels);
    const bool on_left = product.a == weights.value;
    if (!factors_.same_set(chain_.keys, given[on_left ? 2 : 1])) {
      throw Declined{"its softmax is not over the axis that is then contracted"};
    }
    const Shape& sizes = flow_.type(product.result).sizes;
    const Dimension width = factors_.add(sizes[sizes.size() - (on_left ? 1 : 2)]);
    chain_.value_width = width;
    if (on_left) {
      chain_.value = product.labelled(product.b, {given[0], given[2], width});
      chain_.result = product.labelled(product.result, {given[0], given[1], width});
    } else {
      chain_.value = product.labelled(product.a, {given[0], width, given[1]});
      chain_.result = product.labelled(product.result, {given[0], width, given[2]});
    }
  }

  const Flow& flow_;
  Factors& factors_;
  Chain chain_;
  std::vector<DType> dtypes_;  // of the scores and weights
  int steps_ = 0;
};

}  // namespace

std::optional<Chain> chain_around_softmax(const Flow& flow, const Node& softmax, Factors& factors) {
  return Walk(flow, factors).around(softmax);
}

}  // namespace ferrite::attention
