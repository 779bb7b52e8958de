#pragma once

#include <functional>

#include "codegen/tiling.h"
#include "ir/nest.h"
#include "runtime/kernel_source.h"

namespace ferrite {

// Work that each task of a launch does first, for itself. It fills buffers that are on chip.
struct Prologue {
  LoopNest nest;
  int first_buffer = 0;
  std::vector<Workspace> buffers;
};

// The workspaces that tell attention which tiles to visit. Each is -1 where it is not needed.
struct TileQueue {
  int counter = -1;      // of the items that have been taken
  int survey = -1;       // what the masks do to each tile
  Expr survey_offset{};  // in the axes of a TiledAttention
};

// One launch. Its nest needs no more splitting: a ColumnSum appears only under Slicing::Outer and
// feeds a Store directly, and under Slicing::Inner all Reduces have pass 1.
struct Phase {
  LoopNest nest;
  Tiling tiling;
  std::optional<Prologue> prologue{};
  TileQueue queue{};
};

// The launches that run a nest, in order. Workspace i is buffer `first_workspace + i`.
struct Schedule {
  std::vector<Phase> phases;
  std::vector<Workspace> workspaces;
};

// Chooses the tiling of a nest that splitting has made.
using Tiler = std::function<Tiling(const LoopNest&)>;

// Applies the tiling's structural choices: one-pass reducers, slices, column sums, flattening.
Schedule make_schedule(const LoopNest& nest, const Tiling& tiling, int first_workspace,
                       const Tiler& tiler);

// How many slices give each of the chip's cores `per_core` tasks, when the outer axes supply
// `tasks` and a slice should hold at least `least_work` of the `work` in a row. All are sizes.
Expr slices_to_fill(const Chip& chip, int per_core, const Expr& tasks, const Expr& work,
                    int64_t least_work);

}  // namespace ferrite
