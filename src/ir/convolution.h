#pragma once

#include "ir/graph.h"

namespace ferrite {

inline constexpr int64_t kThinGroup = 4;  // channels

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

  // Whether it slides a fixed window, in fixed steps, over groups of at most this many channels,
  // each of which gives at most as many. Beyond 1, a lone channel may give more.
  bool has_thin_groups(const Graph& graph, int64_t channels) const;
  bool is_depthwise(const Graph& graph) const { return has_thin_groups(graph, 1); }
  // Whether its groups are too thin for a library's tiles on its device.
  bool is_thin(const Graph& graph) const;
  // And it is better generated, as its image's channels lie apart. A library would transpose that
  // and back.
  bool filters_planes(const Graph& graph) const;
  bool has_unit_strides() const;
};

}  // namespace ferrite
