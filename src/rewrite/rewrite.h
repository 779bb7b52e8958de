#pragma once

#include <functional>
#include <map>

#include "graph/graph.h"
#include "support/options.h"

namespace ferrite {

using RewriteCounts = std::map<std::string, int>;

// What rewrites need to know of the later stages.
struct Outlook {
  // Whether the operator becomes generated code, which reads and writes any layout.
  std::function<bool(const Node&)> is_lowered;
  // Whether the device's matmuls and convolutions run on tensor cores, through cuBLAS and cuDNN.
  std::function<bool(const Device&)> has_tensor_cores;
  // Whether a @ b is quick there although its result's rows are not aligned.
  std::function<bool(const TensorType& a, const TensorType& b)> is_staggered;
  bool may_time = false;
};

// Removes work, and then arranges the rest as the libraries want it.
RewriteCounts rewrite(Graph& graph, const Options& options, const Outlook& outlook);

// What `disable` accepts.
std::vector<std::string> rewrite_names();

}  // namespace ferrite
