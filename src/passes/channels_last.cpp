#include "passes/channels_last.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "ir/layout.h"
#include "passes/convolutions.h"
#include "passes/moved_views.h"
#include "sym/interval.h"

namespace ferrite {
namespace {

const DimOrder kChannelsLast{0, 2, 3, 1};

// Channels-last, oneDNN's strided 1 x 1 kernel overruns its workspace in the weight's gradient if
// the channels do not fill a vector: github.com/uxlfoundation/oneDNN/issues/6035.
bool overruns_in_onednn(const Convolution& convolution, const TensorType& weight) {
  constexpr int64_t kWidestVector = 16;
  const auto is_one = [](const Expr& x) { return x == 1; };
  const auto least = [&](int dim) { return interval_of(weight.sizes[dim]).low; };
  return convolution.is_backward && weight.device.is_host() && least(1) < kWidestVector &&
         least(2) <= 1 && least(3) <= 1 && !std::ranges::all_of(convolution.stride, is_one);
}

class Mover {
 public:
  Mover(Graph& graph, const TargetInfo& target_info)
      : graph_(graph),
        editor_(graph),
        target_info_(target_info),
        moved_(graph.values.size(), kNoValue) {}

  int run() {
    bool is_first = true;
    editor_.edit([&](Node& node) {
      if (std::exchange(is_first, false)) receive_inputs();
      if (wants_channels_last(node)) {
        move_convolution(node);
      } else if (node.kind == NodeKind::View) {
        follow_view(node);
      } else if (can_follow(node)) {
        follow_operands(node);
      } else {
        editor_.keep(std::move(node));
      }
    });
    save_as_moved();
    return count_;
  }

 private:
  ValueId latest(ValueId id) const { return moved_[id] == kNoValue ? id : moved_[id]; }

  // A value with this order of dimensions to compute in place of `id`, or `id` if it has that order
  // or must stay.
  ValueId twin_of(ValueId id, const DimOrder& order) {
    const TensorType traced = editor_.type(id);
    const TensorType wanted = dense_in_order(traced, order);
    const Value& value = graph_.values[id];
    if (same_layout(traced, wanted) || editor_.is_mutated(id) || !value.bindings.empty()) return id;
    return moved_[id] = editor_.new_value(wanted);
  }

  void receive_inputs() {
    for (const auto& [position, order] : graph_.input_orders) {
      const ValueId id = graph_.inputs[position].value;
      // An input that binds a symbol to a stride keeps its layout: the stride would change.
      const auto is_stride = [](const Binding& b) { return b.source == Binding::Source::Stride; };
      if (!editor_.has_type(id) || editor_.is_mutated(id) ||
          std::ranges::any_of(graph_.values[id].bindings, is_stride))
        continue;
      moved_[id] = graph_.inputs[position].value =
          editor_.new_value(dense_in_order(editor_.type(id), order));
      std::swap(graph_.values[moved_[id]].bindings, graph_.values[id].bindings);
      std::swap(graph_.values[moved_[id]].aliased, graph_.values[id].aliased);
      for (const auto& [other, role] : graph_.inputs) {
        if (graph_.values[other].aliased == id) graph_.values[other].aliased = moved_[id];
      }
      editor_.copy(moved_[id], id);
    }
  }

  bool wants_channels_last(const Node& node) const {
    const std::optional<Convolution> convolution = editable_convolution(node, editor_);
    if (!convolution) return false;
    // Generated code takes these as they lie, unless an earlier convolution has moved the image.
    if (moved_[convolution->input] == kNoValue && convolution->filters_planes(graph_) &&
        target_info_.options.allows(node.short_name())) {
      return false;
    }
    const TensorType input = editor_.type(convolution->input);
    if (input.rank() == 4 && !input.device.is_host() && !is_channels_last(input) &&
        is_better_as_it_lies(*convolution)) {
      return false;
    }
    return input.rank() == 4 && (is_half(input.dtype) || input.dtype == DType::F32) &&
           input.elements() != 0 &&
           !overruns_in_onednn(*convolution, editor_.type(convolution->weight)) &&
           (input.device.is_host() || target_info_.has_tensor_cores(input.device));
  }

  bool is_better_as_it_lies(const Convolution& convolution) const {
    const Shape weight = editor_.type(convolution.weight).sizes;
    // cuDNN pads such groups either way, and does so slowly unless it also transposes them.
    if (convolution.groups != 1 && weight[1].is_constant() &&
        !std::has_single_bit<uint64_t>(weight[1].constant()))
      return true;
    // These gain less than the copies cost: a 1 x 1 window is a plain product in either layout.
    return moved_[convolution.input] == kNoValue &&
           (weight[2] * weight[3] == 1 ||
            nominal(weight[0]) < kAlignedChannels * nominal(convolution.groups));
  }

  void keep_with_results(Node& node, const std::function<ValueId(ValueId)>& twin) {
    const std::vector<ValueId> traced = node.results;
    for (ValueId& id : node.results) id = editor_.has_type(id) ? twin(id) : id;
    editor_.keep(std::move(node));
    for (const ValueId id : traced) {
      if (id != kNoValue && moved_[id] != kNoValue) editor_.copy(moved_[id], id);
    }
  }

  void move_convolution(Node& node) {
    const size_t values = graph_.values.size();
    for (Argument& argument : node.arguments) {
      const auto* value = argument.as<Argument::Reference>();
      if (value == nullptr || editor_.type(value->id).rank() != 4) continue;
      const ValueId source = latest(value->id);
      const TensorType wanted = dense_in_order(editor_.type(source), kChannelsLast);
      ValueId image = editor_.with_strides(source, wanted.strides);
      // PyTorch reads the stride of a single row or channel too, to tell which layout an image has.
      if (editor_.type(image).strides != wanted.strides)
        image = editor_.view(image, wanted.sizes, wanted.strides);
      argument = reference(image);
    }
    keep_with_results(node, [&](ValueId id) {
      return editor_.type(id).rank() == 4 ? twin_of(id, kChannelsLast) : id;
    });
    if (graph_.values.size() > values) ++count_;
  }

  void follow_view(Node& node) {
    for (const ValueId id : node.results) {
      const ValueId base = graph_.values[id].aliased;
      if (moved_[base] == kNoValue) continue;
      const std::optional<TensorType> type =
          view_after_moving(editor_.type(id), editor_.type(base), editor_.type(moved_[base]));
      if (type) moved_[id] = editor_.view(moved_[base], editor_.new_value(*type));
    }
    editor_.keep(std::move(node));
  }

  bool can_follow(const Node& node) const {
    return node.kind == NodeKind::Operator && node.mutated.empty() &&
           target_info_.is_lowered(node) && !node.short_name().starts_with("as_strided");
  }

  // The order of the first moved operand that varies along all of the result's dimensions.
  std::optional<DimOrder> order_for(const TensorType& result,
                                    const std::vector<ValueId>& moved) const {
    if (!is_dense(result)) return std::nullopt;
    for (const ValueId id : moved) {
      const TensorType type = editor_.type(id);
      bool spans = type.rank() == result.rank();
      for (int dim = 0; spans && dim < type.rank(); ++dim) {
        spans = result.sizes[dim] == 1 || (type.sizes[dim] != 1 && type.strides[dim] != 0);
      }
      if (spans) return memory_order(type);
    }
    return std::nullopt;
  }

  void follow_operands(Node& node) {
    std::vector<ValueId> moved;
    for_each_leaf(node.arguments, [&](Argument& leaf) {
      const auto* value = leaf.as<Argument::Reference>();
      if (value == nullptr || moved_[value->id] == kNoValue) return;
      moved.push_back(moved_[value->id]);
      leaf = reference(moved.back());
    });
    keep_with_results(node, [&](ValueId id) {
      const std::optional<DimOrder> order =
          moved.empty() ? std::nullopt : order_for(editor_.type(id), moved);
      return order && graph_.values[id].aliased == kNoValue ? twin_of(id, *order) : id;
    });
  }

  void save_as_moved() {
    for (int position = graph_.public_outputs; position < std::ssize(graph_.outputs); ++position) {
      const auto* value = graph_.outputs[position].as<Argument::Reference>();
      if (value == nullptr || moved_[value->id] == kNoValue) continue;
      const TensorType type = editor_.type(moved_[value->id]);
      if (!is_dense(type) || !is_dense(editor_.type(value->id))) continue;
      graph_.output_orders[position] = memory_order(type);
      graph_.outputs[position] = reference(moved_[value->id]);
    }
  }

  Graph& graph_;
  Editor editor_;
  const TargetInfo& target_info_;
  std::vector<ValueId> moved_;  // by traced value: the same elements in another layout
  int count_ = 0;
};

}  // namespace

int lay_out_channels_last(Graph& graph, const TargetInfo& target_info) {
  return Mover(graph, target_info).run();
}

}  // namespace ferrite
