#pragma once

#include "ir/graph.h"

namespace ferrite {

// A convolution of plain tensors in any number of dimensions, or its backward.
struct Convolution {
  ValueId input = kNoValue, weight = kNoValue, bias = kNoValue;
  // The forward's result, or the gradient of it that the backward is given.
  ValueId output = kNoValue;
  bool is_backward = false;
  bool is_transposed = false;
  Shape stride, padding, dilation;  // by spatial dimension
  Expr groups = 1;

  // The one place where a convolution is recognised.
  static std::optional<Convolution> of(const Node& node, const Graph& graph);

  // Whether it slides a fixed window over each channel alone, in fixed steps.
  bool is_depthwise(const Graph& graph) const;
  // And is better generated, as its image's channels lie apart. A library would transpose that and
  // back.
  bool filters_planes(const Graph& graph) const;
  bool has_unit_strides() const;
};

}  // namespace ferrite
