#include "passes/slow_convolutions.h"

#include <utility>

#include "ir/layout.h"
#include "passes/convolutions.h"
#include "support/integer.h"

namespace ferrite {
namespace {

constexpr int64_t kMostThinChannels = 4, kMostWidenedChannels = 32;
// On fewer pixels, cuDNN uses no tensor cores either way.
constexpr double kFewestWidenedPixels = 1 << 17;

bool is_static_in_half(const Convolution& convolution, const Editor& editor) {
  return is_half(editor.type(convolution.weight).dtype) && has_static_window(convolution, editor);
}

bool flip_gradient(Node& node, const Convolution& convolution, Editor& editor) {
  if (!convolution.is_backward || node.results[kOfInput] == kNoValue) return false;
  const TensorType type = editor.type(convolution.weight);
  if (!is_static_in_half(convolution, editor) || convolution.stride != Shape{1, 1} ||
      type.sizes[1] != 1 || convolution.groups != type.sizes[0]) {
    return false;
  }
  Shape padding;
  for (const int dim : {0, 1}) {
    padding.push_back(convolution.dilation[dim] * (type.sizes[2 + dim] - 1) -
                      convolution.padding[dim]);
    if (padding.back().constant() < 0) return false;
  }
  const ValueId flipped = editor.call(
      "aten.flip.default", {{"self", reference(convolution.weight)}, {"dims", list_of({2, 3})}},
      editor.new_value({type.dtype, type.device, type.sizes, contiguous_strides(type.sizes)}));
  editor.call("aten.convolution.default",
              {{"input", reference(convolution.output)},
               {"weight", reference(flipped)},
               {"bias", {}},
               {"stride", list_of({1, 1})},
               {"padding", list_of(padding)},
               {"dilation", list_of(convolution.dilation)},
               {"transposed", {false}},
               {"output_padding", list_of({0, 0})},
               {"groups", {convolution.groups}}},
              take_gradient(node, kOfInput));
  if (node.results[kOfWeight] != kNoValue || node.results[kOfBias] != kNoValue)
    editor.keep(std::move(node));
  return true;
}

ValueId padded_across(Editor& editor, ValueId id, const Expr& before, const Expr& after) {
  TensorType type = editor.type(id);
  type.sizes.back() = before + type.sizes.back() + after;
  return editor.call(
      "aten.constant_pad_nd.default",
      {{"self", reference(id)}, {"pad", list_of({before, after})}, {"value", {Expr(0)}}},
      editor.new_value({type.dtype, type.device, type.sizes, contiguous_strides(type.sizes)}));
}

// A pixel's channels, rounded up so that one store writes them all.
Expr filled_pixel(const Expr& channels) { return power_of_two_at_least(channels.constant()); }

// The windows along a row of an image.
struct RowWindows {
  Expr count, width, stride = 1, dilation = 1;
};

// A channels-last image with a pixel for each window. Only zeros meet the zeros that fill its
// channels up, so an infinity spreads no further than it did.
ValueId with_windows_as_channels(Editor& editor, ValueId image, const RowWindows& row,
                                 const Expr& channels) {
  const TensorType type = editor.type(image);
  const Shape sizes{type.sizes[0], type.sizes[2], row.count, row.width, type.sizes[1]};
  const Shape strides{type.strides[0], type.strides[2], type.strides[3] * row.stride,
                      type.strides[3] * row.dilation, type.strides[1]};
  const Expr pixel = filled_pixel(sizes[4]);
  const ValueId windows =
      padded_across(editor, editor.view(image, sizes, strides), 0, pixel - sizes[4]);
  const Shape flat{sizes[0], sizes[1], row.count, sizes[3] * pixel};
  const ValueId filled = padded_across(editor, editor.view(windows, flat, contiguous_strides(flat)),
                                       0, channels - flat[3]);
  const Shape result{sizes[0], channels, sizes[1], row.count};
  return editor.view(filled, result, channels_last_strides(result));
}

bool widen(Node& node, const Convolution& convolution, Editor& editor) {
  const bool is_backward = convolution.is_backward;
  if (!is_static_in_half(convolution, editor) || convolution.groups != 1 ||
      convolution.filters_planes(editor.graph()) ||
      !editor.type(convolution.input).sizes[1].is_constant() ||
      (is_backward &&
       (node.results[kOfInput] != kNoValue || node.results[kOfWeight] == kNoValue))) {
    return false;
  }
  const TensorType weight = editor.type(convolution.weight);
  const Expr pixel = filled_pixel(weight.sizes[1]);
  const Expr channels = ceil_div(pixel * weight.sizes[3], kAlignedChannels) * kAlignedChannels;
  if (weight.sizes[1].constant() > kMostThinChannels || weight.sizes[3] == 1 ||
      channels.constant() > kMostWidenedChannels) {
    return false;
  }
  const Shape image = editor.type(convolution.output).sizes;
  if (nominal(image[0] * image[2] * image[3]) < kFewestWidenedPixels) return false;
  const ValueId input =
      padded_across(editor, convolution.input, convolution.padding[1], convolution.padding[1]);
  const ValueId wide_weight =
      with_windows_as_channels(editor, convolution.weight, {1, weight.sizes[3]}, channels);
  const RowWindows row{image[3], weight.sizes[3], convolution.stride[1], convolution.dilation[1]};
  argument_named(node, "input") = reference(with_windows_as_channels(editor, input, row, channels));
  argument_named(node, "weight") = reference(wide_weight);
  argument_named(node, "stride") = list_of({convolution.stride[0], 1});
  argument_named(node, "padding") = list_of({convolution.padding[0], 0});
  argument_named(node, "dilation") = list_of({convolution.dilation[0], 1});
  if (!is_backward) {
    editor.keep(std::move(node));
    return true;
  }
  const ValueId wide_gradient = editor.new_value(editor.type(wide_weight));
  const ValueId gradient = std::exchange(node.results[kOfWeight], wide_gradient);
  editor.keep(std::move(node));
  const Shape strides{weight.sizes[2] * channels, 1, channels, pixel};
  editor.copy(editor.view(wide_gradient, weight.sizes, strides), gradient);
  return true;
}

}  // namespace

int flip_depthwise_gradients(Graph& graph, const TargetInfo& target_info) {
  return edit_convolutions(graph, target_info, flip_gradient);
}

int widen_thin_convolutions(Graph& graph, const TargetInfo& target_info) {
  return edit_convolutions(graph, target_info, widen);
}

}  // namespace ferrite
