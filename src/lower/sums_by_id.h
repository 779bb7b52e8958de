#pragma once

#include "lower/builder.h"

namespace ferrite {

// Each of some tokens adds a slice to the slice of a result that its id names. Here that is done
// as a gather, which writes the result once, fuses with its readers and needs few atomics.
struct SumsById {
  struct Token {
    Expr id;
    Scalar counts;  // false for padding
  };

  Shape sizes;  // of the result
  int dim = 0;  // that the ids index
  Expr tokens;
  DType dtype = DType::F32;  // of the terms
  std::function<Token(Point&, const Expr& token)> token;
  // The element of a slice. The index is the result's, with a token in place of the id.
  std::function<Scalar(Point&, const Shape& index, Scalar mask)> term;

  // Whether `gather` should beat an atomic addition for each element.
  bool is_worth_gathering(const Builder& b) const;
  Tensor gather(Builder& b) const;
};

}  // namespace ferrite
