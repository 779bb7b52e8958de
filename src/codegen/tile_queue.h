#pragma once

#include "codegen/nest_part.h"

namespace ferrite {

// What a survey says of a tile of scores.
inline constexpr int kTileIsShown = 1, kTileIsClear = 2;

// The launches that precede attention under Tiling::tile_queue, and where they leave their results.
struct QueuePreparation {
  std::vector<LoopNest> nests;
  TileQueue queue;
};

QueuePreparation prepare_tile_queue(const LoopNest& nest, const Tiling& tiling,
                                    Workspaces& workspaces);

}  // namespace ferrite
