#pragma once

#include "targets/triton/dot/tiled_nest.h"

namespace ferrite::triton {

// What a mask does to a whole tile of scores. A mask is a selection, after all other work on a
// score, between it and a constant that leaves it no weight.
struct TileVisibility {
  std::vector<OpId> unmasked;  // by sum: the score where every mask shows it
  // Of the tile's numbers alone. If in doubt, it may show some scores and hide some.
  OpId may_show = kNoOp, may_hide = kNoOp;
  double fill = 0;  // the greatest of the constants that stand for a score
};

// Adds them to the nest, by interval arithmetic on the masks' conditions. In a backward the masks
// select between a weight and zero.
TileVisibility add_tile_visibility(TiledNest& tiled);

}  // namespace ferrite::triton
