#pragma once

#include "codegen/score_masks.h"
#include "codegen/tile_bounds.h"
#include "ir/nest.h"

namespace ferrite {

// An attention nest, or one of its gradients, with its rows and its keys cut into tiles. The rows
// are the outer axis before the width. The axes become
//
//   [batch..., row tile, row, width] x [key tile, key, depth]
//
// where `row` and `key` run within a tile, and past the end in a ragged one. A division by a
// multiple of a tile's side is then the same throughout the tile, as a BlockMask's is.
struct TiledAttention {
  TiledAttention(const LoopNest& whole, int tile_rows, int tile_keys);

  static uint64_t bit(int axis) { return uint64_t{1} << axis; }
  std::span<const Expr> batch() const { return std::span(nest.extents).first(row_tile); }
  // Each is one tile of rows, with all its keys.
  Expr items() const { return product(batch()) * nest.extents[row_tile]; }
  bool has_softmax() const { return nest.body[sums[0]].kind == OpKind::Attend; }
  // For conditions in `body`, which begins as the nest's does.
  TileBounds bounds_in(Body& body, TileBounds::Lines lines) const;

  LoopNest nest;
  int row_tile, row, width, key_tile, key, depth;  // axes
  Expr rows, keys;                                 // of the whole nest
  std::vector<OpId> contracts, sums;               // the latter are the Attend, or the Weighs
  ScoreMasks masks;
  // Of a tile's numbers alone: whether it may show a score, and whether it surely is all clear.
  OpId may_show = kNoOp, is_all_clear = kNoOp;
  // Whether those two are poor guesses, and a look at every point of the masks would repay itself.
  bool wants_survey = false;

 private:
  void cut(const LoopNest& whole);
  void find_masks();
};

}  // namespace ferrite
