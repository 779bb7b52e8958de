#include "passes/backward_slice.h"

#include <algorithm>

#include "ir/layout.h"
#include "passes/editor.h"
#include "passes/separate_gradients.h"
#include "support/error.h"

namespace ferrite {
namespace {

// How a value depends on the tangents. A node's dependence is the greatest of its operands'.
enum class Dependence : uint8_t { None, Absent, Present, Pending };

class BackwardSlicer {
 public:
  BackwardSlicer(const Graph& backward, const SliceRequest& request, const SliceProgress& before)
      : graph_(backward),
        request_(request),
        before_(before),
        has_run_(before.has_run),
        is_last_(!request.intermediate &&
                 std::ranges::count(request.tangents, TangentState::Pending) == 0),
        dependences_(backward.values.size()),
        needed_(backward.values.size()) {
    has_run_.resize(backward.nodes.size());
  }

  BackwardSlice run() && {
    propagate();
    const std::vector<Argument> gradients = graph_.outputs;
    const std::vector<ValueId> blanks = choose_outputs();
    const std::vector<bool> runs = choose_nodes();
    std::vector<ValueId> carried;
    if (!is_last_) carried = still_needed(gradients);
    for (const ValueId id : carried) {
      graph_.outputs.push_back(reference(id));
      needed_[id] = true;
    }
    rebuild(runs, blanks);
    const auto count = static_cast<int>(gradients.size());
    if (!is_last_ || !before_.has_run.empty()) separate_from_other_slices(graph_, count + 1);
    separate_gradients(graph_, count);
    std::vector<int> inputs_read = take_inputs();
    return {std::move(graph_), std::move(inputs_read), {std::move(has_run_), std::move(carried)}};
  }

 private:
  ValueId tangent(int number) const { return graph_.inputs[request_.positions[number]].value; }
  bool is_absent(ValueId id) const { return dependences_[id] == Dependence::Absent; }

  // Whether zeros can stand in for an absent value. Any other absent value is computed, from
  // tangents of zeros.
  bool is_skipped(ValueId id) const {
    return is_absent(id) && graph_.values[id].type && graph_.values[id].bindings.empty();
  }

  Dependence dependence_of(const Node& node) const {
    Dependence greatest = Dependence::None;
    for (const ValueId id : references_in(node.arguments)) {
      greatest = std::max(greatest, dependences_[id]);
    }
    return greatest;
  }

  void propagate() {
    for (int number = 0; number < request_.positions.size(); ++number) {
      const TangentState state = request_.tangents[number];
      Dependence& dependence = dependences_[tangent(number)] = Dependence::Present;
      if (state == TangentState::Pending) dependence = Dependence::Pending;
      if (state == TangentState::Absent || number == request_.intermediate) {
        dependence = Dependence::Absent;
      }
    }
    for (int index = 0; index < graph_.nodes.size(); ++index) {
      Node& node = graph_.nodes[index];
      const Dependence dependence =
          node.op == kOutputGradient ? resolve_output_gradient(node) : dependence_of(node);
      for (const ValueId id : node.results) {
        if (id != kNoValue) dependences_[id] = dependence;
      }
      if (node.op == kJointGradient) pass_on(node, node.operand("gradient"));
      if (const ValueId term = only_term_of(node); term != kNoValue) pass_on(node, term);
    }
  }

  Dependence resolve_output_gradient(Node& node) {
    const Expr* given = node["tangent"].as<Expr>();
    FERRITE_ASSERT(given != nullptr);
    const int number = static_cast<int>(given->constant());
    const ValueId sum = node.operand("gradient");
    const bool is_whole =
        number < request_.tangents.size() && request_.tangents[number] == TangentState::Whole;
    const bool is_view = number >= request_.positions.size();
    pass_on(node, is_whole && !is_view ? tangent(number) : sum);
    if (number == request_.intermediate) {
      intermediate_ = sum;
      return Dependence::Pending;
    }
    return is_whole && is_view ? Dependence::Absent : dependence_of(node);
  }

  // Where autograd adds an absent gradient to another, that other gradient.
  ValueId only_term_of(const Node& node) const {
    if (node.op != "aten.add.Tensor" || node["alpha"] != Argument{Expr(1)}) return kNoValue;
    ValueId kept = node.operand("self");
    ValueId dropped = node.operand("other");
    if (kept == kNoValue || dropped == kNoValue) return kNoValue;
    if (is_absent(kept)) std::swap(kept, dropped);
    const auto& term = graph_.values[kept].type;
    const auto& sum = graph_.values[node.results[0]].type;
    const bool is_alike = term && sum && term->dtype == sum->dtype && term->sizes == sum->sizes &&
                          term->device == sum->device;
    return is_alike && is_absent(dropped) && !is_absent(kept) ? kept : kNoValue;
  }

  // The node's result becomes a view of `source`, or a copy where their layouts differ.
  void pass_on(Node& node, ValueId source) {
    const std::optional<TensorType>& type = graph_.values[source].type;
    Value& result = graph_.values[node.results[0]];
    const bool is_view =
        type && result.type && !is_absent(source) && same_layout(*type, *result.type);
    if (is_view) result.aliased = source;
    node = {.op = is_view ? "aten.alias.default" : "aten.clone.default",
            .kind = is_view ? NodeKind::View : NodeKind::Operator,
            .arguments = {reference(source)},
            .names = {"self"},
            .results = node.results,
            .source = node.source};
  }

  // Returns the new values that fill in for missing gradients.
  std::vector<ValueId> choose_outputs() {
    std::vector<ValueId> blanks;
    for (Argument& output : graph_.outputs) {
      const auto* value = output.as<Argument::Reference>();
      if (value == nullptr) continue;
      const ValueId id = value->id;
      const std::optional<TensorType> type = graph_.values[id].type;
      const bool is_pending = dependences_[id] == Dependence::Pending;
      if (!request_.intermediate && !is_pending && !is_absent(id)) {
        needed_[id] = true;
      } else if (request_.fills_outputs && type) {
        blanks.push_back(static_cast<ValueId>(graph_.values.size()));
        graph_.values.push_back({type});
        output = reference(blanks.back());
      } else {
        output = {};
      }
    }
    const bool has_intermediate = intermediate_ != kNoValue && !is_absent(intermediate_);
    if (has_intermediate) needed_[intermediate_] = true;
    graph_.outputs.push_back(has_intermediate ? reference(intermediate_) : Argument{});
    return blanks;
  }

  std::vector<bool> choose_nodes() {
    std::vector<bool> runs(graph_.nodes.size());
    for (int index = static_cast<int>(graph_.nodes.size()) - 1; index >= 0; --index) {
      const Node& node = graph_.nodes[index];
      const Dependence dependence = dependence_of(node);
      if (has_run_[index] || dependence == Dependence::Pending) continue;
      const bool is_idle = dependence == Dependence::Absent;
      runs[index] = (is_last_ && !is_idle && (node.has_effects || !node.mutated.empty())) ||
                    std::ranges::any_of(node.results, [&](ValueId id) {
                      if (id == kNoValue || is_skipped(id)) return false;
                      return needed_[id] || (!is_idle && !graph_.values[id].bindings.empty());
                    });
      if (!runs[index]) continue;
      // A value that is absent only until a tangent arrives is computed again then.
      has_run_[index] = !is_idle;
      for (const ValueId id : references_in(node.arguments)) needed_[id] = true;
    }
    return runs;
  }

  // The values computed so far that a later slice may read, or take a size from.
  std::vector<ValueId> still_needed(const std::vector<Argument>& gradients) const {
    std::vector<bool> is_read(dependences_.size());
    for (const ValueId id : references_in(gradients)) is_read[id] = true;
    for (int index = 0; index < graph_.nodes.size(); ++index) {
      if (has_run_[index]) continue;
      for (const ValueId id : references_in(graph_.nodes[index].arguments)) is_read[id] = true;
    }
    std::vector<ValueId> carried;
    for (int index = 0; index < graph_.nodes.size(); ++index) {
      for (const ValueId id : graph_.nodes[index].results) {
        if (!has_run_[index] || id == kNoValue) continue;
        const bool is_new = index >= before_.has_run.size() || !before_.has_run[index];
        const bool is_held = is_new || std::ranges::count(before_.carried, id) > 0;
        if (is_held && (is_read[id] || !graph_.values[id].bindings.empty())) carried.push_back(id);
      }
    }
    return carried;
  }

  // A factory that gives the value, which has storage of its own from now on.
  Node made_by(const char* op, ValueId id) {
    Value& value = graph_.values[id];
    FERRITE_ASSERT(value.type.has_value());
    const TensorType type = *value.type;
    value = {TensorType{type.dtype, type.device, type.sizes, contiguous_strides(type.sizes)}};
    return {.op = op,
            .arguments = {list_of(type.sizes), {type.dtype}, {type.device}},
            .names = {"size", "dtype", "device"},
            .keywords = 2,
            .results = {id}};
  }

  void rebuild(const std::vector<bool>& runs, const std::vector<ValueId>& blanks) {
    std::vector<Node> nodes;
    std::vector<bool> is_made(dependences_.size());
    for (int index = 0; index < runs.size(); ++index) {
      if (!runs[index]) continue;
      for (const ValueId id : references_in(graph_.nodes[index].arguments)) {
        if (!is_skipped(id) || is_made[id]) continue;
        nodes.push_back(made_by("aten.zeros.default", id));
        is_made[id] = true;
      }
      nodes.push_back(std::move(graph_.nodes[index]));
      for (const ValueId id : nodes.back().results) {
        if (id != kNoValue) is_made[id] = true;
      }
    }
    for (const ValueId id : blanks) nodes.push_back(made_by("aten.empty.memory_format", id));
    graph_.nodes = std::move(nodes);
  }

  std::vector<int> take_inputs() {
    std::vector<int> read;
    for (int position = 0; position < graph_.inputs.size(); ++position) {
      const ValueId id = graph_.inputs[position].value;
      ValueId& owner = graph_.values[id].aliased;
      if (owner != kNoValue && std::ranges::count(graph_.inputs, owner, &Input::value) == 0)
        owner = kNoValue;
      if ((needed_[id] && !is_skipped(id)) || !graph_.values[id].bindings.empty()) {
        read.push_back(position);
      } else {
        graph_.inputs[position].value = static_cast<ValueId>(graph_.values.size());
        graph_.values.emplace_back();
        graph_.input_orders.erase(position);
      }
    }
    for (const ValueId id : before_.carried) {
      Value& value = graph_.values[id];
      value.aliased = kNoValue;
      if (value.type) value.type->offset = 0;
      graph_.inputs.push_back({id});
    }
    return read;
  }

  Graph graph_;
  const SliceRequest& request_;
  const SliceProgress& before_;
  std::vector<bool> has_run_;
  bool is_last_;
  std::vector<Dependence> dependences_;
  std::vector<bool> needed_;
  ValueId intermediate_ = kNoValue;
};

}  // namespace

BackwardSlice slice_backward(const Graph& backward, const SliceRequest& request,
                             const SliceProgress& before) {
  return BackwardSlicer(backward, request, before).run();
}

}  // namespace ferrite
