#pragma once

#include "lower/builder.h"

namespace ferrite {

// An element of the gradient of the row that a token looked up. Its position counts through all
// the ids.
using TokenGradient =
    std::function<Scalar(Point&, const Expr& position, const Expr& column, Scalar mask)>;

// Defines the result, the gradient of a table, as the tokens' gradients summed by their ids. The
// node has the arguments `indices`, `padding_idx` and `scale_grad_by_freq`.
void define_table_gradient(Builder& b, const TokenGradient& gradient);

}  // namespace ferrite
