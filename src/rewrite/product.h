#pragma once

#include "rewrite/editor.h"

namespace ferrite {

// A call of mm, or of addmm with a bias for each column, on plain tensors.
struct Product {
  ValueId a = kNoValue, b = kNoValue, bias = kNoValue, result = kNoValue;
  bool is_scaled = false;

  static std::optional<Product> of(const Node& node, const Editor& editor);
};

}  // namespace ferrite
