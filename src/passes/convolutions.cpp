#include "passes/convolutions.h"

#include <algorithm>
#include <utility>

#include "ir/layout.h"

namespace ferrite {
namespace {

bool is_static(const Shape& shape) { return std::ranges::all_of(shape, &Expr::is_constant); }

bool split_bias(Node& node, const Convolution& convolution, Editor& editor) {
  const ValueId bias = convolution.bias;
  if (bias == kNoValue) return false;
  const ValueId result = convolution.output;
  const TensorType type = editor.type(result);
  const ValueId unbiased = editor.new_value(type);
  argument_named(node, "bias") = {};
  node.results = {unbiased};
  editor.keep(std::move(node));
  Shape sizes(type.rank() - 1, 1), strides(type.rank() - 1, 1);
  sizes[0] = type.sizes[1];
  strides[0] = editor.type(bias).strides[0];
  editor.call("aten.add.Tensor",
              {{"self", reference(unbiased)},
               {"other", reference(editor.view(bias, sizes, strides))},
               {"alpha", {Expr(1)}}},
              result, 1);
  return true;
}

bool split_bias_gradient(Node& node, const Convolution& convolution, Editor& editor) {
  const ValueId result = take_gradient(node, kOfBias);
  if (result == kNoValue) return false;
  const ValueId gradient = convolution.output;
  Shape dims{0};
  for (int dim = 2; dim < editor.type(gradient).rank(); ++dim) dims.emplace_back(dim);
  editor.call("aten.sum.dim_IntList",
              {{"self", reference(gradient)}, {"dim", list_of(dims)}, {"keepdim", {false}}},
              result);
  editor.keep(std::move(node));
  return true;
}

TensorType with_one_row(TensorType type) {
  type.sizes.insert(type.sizes.begin() + 2, 1);
  type.strides.insert(type.strides.begin() + 2, type.sizes[3] * type.strides[2]);
  return type;
}

bool make_an_image(Node& node, const Convolution& convolution, Editor& editor) {
  constexpr double kFewestElements = 1 << 20;  // that take longer to transpose than a launch does
  const TensorType weight = editor.type(convolution.weight),
                   output = editor.type(convolution.output);
  if (weight.rank() != 3 || output.rank() != 3 || !is_half(weight.dtype) ||
      convolution.is_transposed || convolution.is_thin(editor.graph()) ||
      !is_static(weight.sizes) || nominal(output.elements()) < kFewestElements) {
    return false;
  }
  for (Argument& argument : node.arguments) {
    const auto* value = argument.as<Argument::Reference>();
    if (value == nullptr || editor.type(value->id).rank() != 3) continue;
    const TensorType image = with_one_row(editor.type(value->id));
    argument = reference(editor.view(value->id, image.sizes, image.strides));
  }
  argument_named(node, "stride") = list_of({1, convolution.stride[0]});
  argument_named(node, "padding") = list_of({0, convolution.padding[0]});
  argument_named(node, "dilation") = list_of({1, convolution.dilation[0]});
  argument_named(node, "output_padding") = list_of({0, 0});
  std::vector<std::pair<ValueId, ValueId>> images;
  for (ValueId& id : node.results) {
    if (id == kNoValue || editor.type(id).rank() != 3) continue;
    TensorType image = with_one_row(editor.type(id));
    image.strides = contiguous_strides(image.sizes);
    images.emplace_back(editor.new_value(image), id);
    id = images.back().first;
  }
  editor.keep(std::move(node));
  for (const auto& [image, sequence] : images) {
    const Shape sizes = editor.type(sequence).sizes;
    editor.copy(editor.view(image, sizes, contiguous_strides(sizes)), sequence);
  }
  return true;
}

class Windows {
 public:
  Windows(const Node& node, const Convolution& convolution, Editor& editor)
      : node_(node),
        convolution_(convolution),
        editor_(editor),
        input_(editor.type(convolution.input)),
        weight_(editor.type(convolution.weight)),
        image_(editor.type(convolution.output)) {}

  bool make_a_matmul() const {
    if (input_.rank() != 4 || !is_half(input_.dtype) || convolution_.bias != kNoValue ||
        convolution_.is_transposed || convolution_.groups != 1) {
      return false;
    }
    if (!is_static(window()) || convolution_.stride != window() ||
        convolution_.padding != Shape{0, 0} || convolution_.dilation != Shape{1, 1} ||
        !is_channels_last(image_)) {
      return false;
    }
    const bool is_backward = convolution_.is_backward;
    if (is_backward && node_.results[kOfBias] != kNoValue) return false;
    if (product(window()) == 1) return is_channels_last(input_);
    const Expr& channels = input_.sizes[1];
    return channels.is_constant() && channels.constant() % kAlignedChannels != 0 &&
           !(is_backward && node_.results[kOfInput] != kNoValue);
  }

  void write_as_matmuls() {
    const Expr pixels = image_.sizes[0] * image_.sizes[2] * image_.sizes[3];
    const Expr outputs = weight_.sizes[0];
    const Expr k = weight_.sizes[1] * product(window());
    const auto weight = [&] {
      return editor_.with_strides(convolution_.weight, contiguous_strides(weight_.sizes));
    };
    if (!convolution_.is_backward) {
      multiply(editor_.view(patches(), {pixels, k}, {k, 1}),
               editor_.view(weight(), {k, outputs}, {1, k}), image_.strides, node_.results[0]);
      return;
    }
    const ValueId gradient = convolution_.output;
    if (node_.results[kOfInput] != kNoValue) {
      multiply(editor_.view(gradient, {pixels, outputs}, {outputs, 1}),
               editor_.view(weight(), {outputs, k}, {k, 1}), channels_last_strides(input_.sizes),
               node_.results[kOfInput]);
    }
    if (node_.results[kOfWeight] != kNoValue) {
      multiply(editor_.view(gradient, {outputs, pixels}, {1, outputs}),
               editor_.view(patches(), {pixels, k}, {k, 1}), contiguous_strides(weight_.sizes),
               node_.results[kOfWeight]);
    }
  }

 private:
  Shape window() const { return {weight_.sizes[2], weight_.sizes[3]}; }

  // The input as a contiguous matrix, with a window in each row.
  ValueId patches() {
    const Shape& from = input_.strides;
    const Shape sizes{image_.sizes[0], image_.sizes[2], image_.sizes[3],
                      input_.sizes[1], window()[0],     window()[1]};
    const Shape strides{from[0], from[2] * window()[0], from[3] * window()[1], from[1], from[2],
                        from[3]};
    return editor_.with_strides(editor_.view(convolution_.input, sizes, strides),
                                contiguous_strides(sizes));
  }

  // The product holds the result's elements at `strides`.
  void multiply(ValueId a, ValueId b, const Shape& strides, ValueId result) {
    const Shape sizes{editor_.type(a).sizes[0], editor_.type(b).sizes[1]};
    const ValueId matrix = editor_.call(
        "aten.mm.default", {{"self", reference(a)}, {"mat2", reference(b)}},
        editor_.new_value({input_.dtype, input_.device, sizes, contiguous_strides(sizes)}));
    const TensorType wanted = editor_.type(result);
    if (same_layout(wanted, {.sizes = wanted.sizes, .strides = strides})) {
      editor_.view(matrix, result);
    } else {
      editor_.copy(editor_.view(matrix, wanted.sizes, strides), result);
    }
  }

  const Node& node_;
  const Convolution& convolution_;
  Editor& editor_;
  TensorType input_, weight_, image_;
};

}  // namespace

std::optional<Convolution> editable_convolution(const Node& node, const Editor& editor) {
  return node.capture_cut.empty() ? Convolution::of(node, editor.graph()) : std::nullopt;
}

int edit_convolutions(Graph& graph, const TargetInfo& target_info,
                      const std::function<bool(Node&, const Convolution&, Editor&)>& replace) {
  return replace_nodes(graph, [&](Node& node, Editor& editor) {
    const std::optional<Convolution> convolution = editable_convolution(node, editor);
    return convolution && target_info.has_tensor_cores(editor.type(convolution->input).device) &&
           replace(node, *convolution, editor);
  });
}

bool has_static_window(const Convolution& convolution, const Editor& editor) {
  const Shape weight = editor.type(convolution.weight).sizes;
  return weight.size() == 4 && !convolution.is_transposed && is_static(weight) &&
         is_static(convolution.stride) && is_static(convolution.padding) &&
         is_static(convolution.dilation) && editor.type(convolution.input).elements() != 0;
}

ValueId take_gradient(Node& node, Gradient gradient) {
  std::get<Argument::List>(argument_named(node, "output_mask").content)[gradient] = {false};
  return std::exchange(node.results[gradient], kNoValue);
}

int split_convolution_biases(Graph& graph, const TargetInfo& target_info) {
  return edit_convolutions(graph, target_info,
                           [](Node& node, const Convolution& convolution, Editor& editor) {
                             return (convolution.is_backward ? split_bias_gradient : split_bias)(
                                 node, convolution, editor);
                           });
}

int sequences_to_images(Graph& graph, const TargetInfo& target_info) {
  // Without that pass, PyTorch would choose the result's layout.
  if (!target_info.options.allows("channels_last")) return 0;
  return edit_convolutions(graph, target_info, make_an_image);
}

int convolutions_to_matmuls(Graph& graph, const TargetInfo& target_info) {
  return edit_convolutions(graph, target_info,
                           [](const Node& node, const Convolution& convolution, Editor& editor) {
                             Windows windows(node, convolution, editor);
                             if (!windows.make_a_matmul()) return false;
                             windows.write_as_matmuls();
                             return true;
                           });
}

}  // namespace ferrite
