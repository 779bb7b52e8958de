#pragma once

#include "sym/expr.h"

namespace ferrite {

// How a window moves along one dimension. Backward, the stride or the dilation must be 1.
struct Sliding {
  // An element that a point's window meets, and the place in the window.
  struct Tap {
    Expr element, place;
  };

  int size = 1, stride = 1;
  Expr padding = 0, dilation = 1;

  int taps(bool is_backward) const { return is_backward ? (size + stride - 1) / stride : size; }

  // Backward, the point is an input, and the elements are the outputs whose windows it is in.
  Tap tap(const Expr& point, const Expr& number, bool is_backward) const {
    if (!is_backward) return {point * stride + number * dilation - padding, number};
    return {floor_div(point + padding, stride) - number * dilation,
            mod(point + padding, stride) + number * stride};
  }
};

}  // namespace ferrite
