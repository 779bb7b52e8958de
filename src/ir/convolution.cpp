#include "ir/convolution.h"

#include <algorithm>

#include "sym/polynomial.h"

namespace ferrite {
namespace {

constexpr int64_t kLargestGreyWindow = 25, kMostOfGrey = 64;  // taps, and results in a group

// One number stands for all dimensions. Empty unless the setting is a list of sizes.
Shape setting_of(const Argument& argument, int dimensions) {
  const auto* list = argument.as<Argument::List>();
  if (list == nullptr || (list->size() != 1 && list->size() != dimensions)) return {};
  Shape setting;
  for (int dim = 0; dim < dimensions; ++dim) {
    const auto* size = (*list)[dim % list->size()].as<Expr>();
    if (size == nullptr) return {};
    setting.push_back(*size);
  }
  return setting;
}

bool are_ones(const Shape& setting) {
  return std::ranges::all_of(setting, [](const Expr& size) { return size == 1; });
}

}  // namespace

std::optional<Convolution> Convolution::of(const Node& node, const Graph& graph) {
  const bool is_backward = node.op == "aten.convolution_backward.default";
  if (node.kind != NodeKind::Operator || (!is_backward && node.op != "aten.convolution.default"))
    return std::nullopt;
  const ValueId weight = node.operand("weight"), bias = node.operand("bias");
  const auto is_plain = [&](ValueId id) { return id == kNoValue || graph.values[id].type; };
  if (!is_plain(weight) || !std::ranges::all_of(node.results, is_plain)) return std::nullopt;
  // Tracing lets through mixed types and a wrong bias, for which PyTorch must raise.
  const auto is_like_weight = [&](ValueId id) {
    return is_plain(id) && graph.type_of(id).dtype == graph.type_of(weight).dtype &&
           graph.type_of(id).device == graph.type_of(weight).device;
  };
  if (!std::ranges::all_of(references_in(node.arguments), is_like_weight) ||
      (bias != kNoValue &&
       graph.type_of(bias).sizes != Shape{graph.type_of(node.results[0]).sizes[1]})) {
    return std::nullopt;
  }
  const int dimensions = graph.type_of(weight).rank() - 2;
  const auto* groups = node["groups"].as<Expr>();
  Convolution made{.input = node.operand("input"),
                   .weight = weight,
                   .bias = bias,
                   .output = is_backward ? node.operand("grad_output") : node.results[0],
                   .is_backward = is_backward,
                   .is_transposed = node["transposed"] != Argument{false},
                   .stride = setting_of(node["stride"], dimensions),
                   .padding = setting_of(node["padding"], dimensions),
                   .dilation = setting_of(node["dilation"], dimensions)};
  if (groups == nullptr || made.stride.empty() || made.padding.empty() || made.dilation.empty())
    return std::nullopt;
  made.groups = *groups;
  return made;
}

bool Convolution::has_thin_groups(const Graph& graph, int64_t channels) const {
  const TensorType &image = graph.type_of(input), &window = graph.type_of(weight);
  const auto is_few = [&](const std::optional<Expr>& count, int64_t most) {
    return count && count->is_constant() && count->constant() <= most;
  };
  // A grey image gives a library nothing to sum over, however many results it has.
  const bool is_grey = channels > 1 && window.sizes[1] == 1 &&
                       is_few(product(std::span(window.sizes).subspan(2)), kLargestGreyWindow);
  return !is_transposed && is_float(image.dtype) && image.rank() == window.rank() &&
         image.elements() != 0 && window.elements() != 0 &&
         image.sizes[1] == groups * window.sizes[1] && is_few(window.sizes[1], channels) &&
         is_few(exact_quotient(window.sizes[0], groups), is_grey ? kMostOfGrey : channels) &&
         std::ranges::all_of(std::span(window.sizes).subspan(2), &Expr::is_constant) &&
         std::ranges::all_of(stride, &Expr::is_constant) &&
         (has_unit_strides() || are_ones(dilation));
}

bool Convolution::is_thin(const Graph& graph) const {
  return has_thin_groups(graph, graph.type_of(input).device.type == "cuda" ? kThinGroup : 1);
}

bool Convolution::has_unit_strides() const { return are_ones(stride); }

bool Convolution::filters_planes(const Graph& graph) const {
  constexpr int64_t kWidestWindow = 31;
  constexpr double kNarrowestImage = 8;
  const TensorType& image = graph.type_of(input);
  const bool pays = image.device.type == "cuda" || (image.device.is_host() && has_unit_strides());
  return pays && image.rank() == 4 && is_thin(graph) && image.strides[3] == 1 &&
         nominal(image.sizes[3]) >= kNarrowestImage &&
         graph.type_of(weight).sizes[3].constant() <= kWidestWindow;
}

}  // namespace ferrite
