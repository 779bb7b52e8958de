#include "passes/separate_gradients.h"

#include <algorithm>
#include <set>

#include "ir/layout.h"
#include "passes/editor.h"
#include "sym/bounds.h"
#include "sym/substitute.h"

namespace ferrite {
namespace {

// A gradient's place in the storage that it shares.
struct GradientSpan {
  ValueId id = kNoValue;
  std::optional<Expr> begin{};  // unknown if an operator, not a view, made the alias
};

// Judged at the traced sizes, as a layout may be dense without a proof.
bool may_be_dense(const TensorType& type) {
  Expr last = 0;
  for (int dim = 0; dim < type.rank(); ++dim)
    last = last + (type.sizes[dim] - 1) * type.strides[dim];
  return nominal(last) + 1 == nominal(type.elements());
}

GradientSpan span_of(const Graph& graph, const std::vector<bool>& is_view, ValueId id) {
  Expr begin = 0;
  for (ValueId at = id; graph.values[at].aliased != kNoValue; at = graph.values[at].aliased) {
    if (!is_view[at] || !graph.values[at].type) return {id};
    begin = begin + graph.type_of(at).offset;
  }
  return {id, begin};
}

ValueId append_copy(Graph& graph, ValueId source) {
  TensorType type = graph.type_of(source);
  type.offset = 0;
  const auto copy = static_cast<ValueId>(graph.values.size());
  graph.values.push_back({std::move(type)});
  graph.nodes.push_back({.op = "aten.clone.default",
                         .arguments = {reference(source)},
                         .names = {"self"},
                         .results = {copy}});
  return copy;
}

}  // namespace

void separate_gradients(Graph& backward, int count) {
  std::vector<bool> is_view(backward.values.size());
  for (const Node& node : backward.nodes) {
    for (const ValueId id : node.results) {
      if (id != kNoValue) is_view[id] = node.kind == NodeKind::View;
    }
  }
  const auto coincide = [&](const GradientSpan& a, const GradientSpan& b) {
    return a.id == b.id || (a.begin && a.begin == b.begin &&
                            same_layout(backward.type_of(a.id), backward.type_of(b.id)));
  };
  const auto ends_before = [&](const GradientSpan& a, const GradientSpan& b) {
    return a.begin && b.begin && is_at_most(*a.begin + backward.type_of(a.id).elements(), *b.begin);
  };
  std::map<ValueId, std::vector<GradientSpan>> taken;  // by the value that owns the storage
  for (Argument& output : std::span(backward.outputs).first(count)) {
    const auto* value = output.as<Argument::Reference>();
    if (value == nullptr || !backward.values[value->id].type) continue;
    if (!may_be_dense(backward.type_of(value->id))) continue;
    const GradientSpan span = span_of(backward, is_view, value->id);
    std::vector<GradientSpan>& others = taken[backward.root_of(span.id)];
    const auto met = std::ranges::find_if(others, [&](const GradientSpan& other) {
      return !ends_before(other, span) && !ends_before(span, other);
    });
    if (met == others.end()) {
      others.push_back(span);
    } else {
      output = reference(coincide(*met, span) ? met->id : append_copy(backward, span.id));
    }
  }
}

void separate_from_other_slices(Graph& slice, int count) {
  std::set<ValueId> own;
  for (const Node& node : slice.nodes) own.insert(node.results.begin(), node.results.end());
  for (const ValueId id : references_in({slice.outputs.begin() + count, slice.outputs.end()}))
    own.erase(slice.root_of(id));
  for (Argument& output : std::span(slice.outputs).first(count)) {
    const auto* value = output.as<Argument::Reference>();
    if (value == nullptr || !slice.values[value->id].type) continue;
    if (may_be_dense(slice.type_of(value->id)) && !own.contains(slice.root_of(value->id)))
      output = reference(append_copy(slice, value->id));
  }
}

}  // namespace ferrite
