#pragma once

#include "ir/nest.h"

namespace ferrite::triton {

// The fewest rows, columns or terms that `tl.dot` takes.
inline constexpr int kLeastDotSide = 16;

// A product of tiles: [rows, terms] by [terms, columns]. Those three are axes of the nest.
struct TileProduct {
  OpId left = kNoOp, right = kNoOp;
  int rows = 0, columns = 0, terms = 0;
  DType type = DType::F32;  // that the factors are multiplied in
  // The inner product whose right factor is this one's transposed, as in a backward, or -1.
  int transpose_of = -1;
};

using NamedProduct = std::pair<OpId, TileProduct>;  // with the operation that gives it

// A grouped matmul masks all but the start of an axis, up to a length that it loads. Only the tiles
// below that need be visited.
struct Limit {
  int axis = -1;
  OpId length = kNoOp, mask = kNoOp;
};

// The product that a nest's inner loop sums. In attention its left factor is made from the scores.
struct Products : TileProduct {
  OpId result = kNoOp;  // the Dot, the Attend or the Weigh
  // Products that the left factor is a function of, by their Contracts.
  std::vector<NamedProduct> inner{};
  Limit limit{};
  // Further Weighs of those products: the keys' gradient shares them with the values'.
  std::vector<NamedProduct> others{};

  // This product, and the others.
  std::vector<NamedProduct> sums() const;

  // Empty if the nest is of another form.
  static std::optional<Products> of(const LoopNest& nest);
};

// Whether a factor goes from memory to the matrix unit as it is.
bool is_plain_factor(const Body& body, OpId factor, DType type);

}  // namespace ferrite::triton
