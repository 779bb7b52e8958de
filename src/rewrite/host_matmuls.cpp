#include "rewrite/host_matmuls.h"

#include <utility>

#include "graph/layout.h"
#include "rewrite/convolutions.h"
#include "rewrite/product.h"

namespace ferrite {
namespace {

constexpr double kFewestProducts = 1 << 24;

bool is_worth_timing(const TensorType& result, const Expr& depth, const Outlook& outlook) {
  const Expr work = result.elements() * depth;
  return outlook.may_time && result.device.is_host() && !outlook.has_tensor_cores(result.device) &&
         result.dtype == DType::F32 && work.is_constant() && nominal(work) >= kFewestProducts;
}

void call_host_matmul(Editor& editor, const Product& product, bool convolves) {
  editor.call("ferrite.host_matmul.default",
              {{"a", reference(product.a)},
               {"b", reference(product.b)},
               {"bias", product.bias == kNoValue ? Argument{} : reference(product.bias)},
               {"convolves", {convolves}}},
              product.result);
}

bool time_product(const Node& node, Editor& editor, const Outlook& outlook) {
  const std::optional<Product> product = Product::of(node, editor);
  if (!product || product->is_scaled ||
      !is_worth_timing(editor.type(product->result), editor.type(product->b).sizes[0], outlook)) {
    return false;
  }
  call_host_matmul(editor, *product, false);
  return true;
}

// Contiguous, with a window of each channel in each row: the order in which a weight is stored.
ValueId windows_of(Editor& editor, ValueId input, const Shape& image, const Geometry& geometry) {
  TensorType type = editor.type(input);
  const Expr &down = geometry.padding[0], &across = geometry.padding[1];
  if (down != 0 || across != 0) {
    type.sizes[2] = type.sizes[2] + down * 2;
    type.sizes[3] = type.sizes[3] + across * 2;
    type = {type.dtype, type.device, type.sizes, contiguous_strides(type.sizes)};
    input = editor.call("aten.constant_pad_nd.default",
                        {{"self", reference(input)},
                         {"pad", list_of({across, across, down, down})},
                         {"value", {Expr(0)}}},
                        editor.new_value(type));
  }
  const Shape& from = type.strides;
  const Shape sizes{image[0],      image[2],           image[3],
                    type.sizes[1], geometry.window[0], geometry.window[1]};
  const Shape strides{from[0], from[2] * geometry.stride[0],   from[3] * geometry.stride[1],
                      from[1], from[2] * geometry.dilation[0], from[3] * geometry.dilation[1]};
  return editor.with_strides(editor.view(input, sizes, strides), contiguous_strides(sizes));
}

bool unfold_small_image(const Node& node, Editor& editor, const Outlook& outlook) {
  if (node.op != kConvolution || !is_convolution(node, editor)) return false;
  const std::optional<Geometry> geometry = Geometry::of(node, editor);
  if (!geometry || node["groups"] != Argument{Expr(1)}) return false;
  const TensorType image = editor.type(node.results[0]);
  const Shape weight = editor.type(operand(node, "weight")).sizes;
  const Expr pixels = image.sizes[0] * image.sizes[2] * image.sizes[3];
  const Expr depth = weight[1] * weight[2] * weight[3];
  if (!is_worth_timing(image, depth, outlook) || !is_channels_last(image) ||
      2 * nominal(pixels) > nominal(weight[0])) {
    return false;
  }
  const ValueId windows = windows_of(editor, operand(node, "input"), image.sizes, *geometry);
  const ValueId rows = editor.with_strides(operand(node, "weight"), contiguous_strides(weight));
  const Product product{
      .a = editor.view(windows, {pixels, depth}, {depth, 1}),
      .b = editor.view(rows, {depth, weight[0]}, {1, depth}),
      .bias = operand(node, "bias"),
      .result = editor.new_value({image.dtype, image.device, {pixels, weight[0]}, {weight[0], 1}})};
  call_host_matmul(editor, product, true);
  editor.view(product.result, node.results[0]);
  return true;
}

}  // namespace

int choose_host_matmuls(Graph& graph, const Outlook& outlook) {
  return replace_nodes(
      graph, [&](Node& node, Editor& editor) { return time_product(node, editor, outlook); });
}

int unfold_small_images(Graph& graph, const Outlook& outlook) {
  return replace_nodes(
      graph, [&](Node& node, Editor& editor) { return unfold_small_image(node, editor, outlook); });
}

}  // namespace ferrite
