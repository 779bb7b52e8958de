#include "codegen/tile_queue.h"

#include "codegen/tiled_attention.h"
#include "support/error.h"
#include "sym/bounds.h"

namespace ferrite {
namespace {

LoopNest zeroing(const Spill& counter) {
  LoopNest nest;
  nest.body.add({.kind = OpKind::Store,
                 .dtype = counter.dtype,
                 .args = {nest.body.integer(counter.dtype, 0), kNoOp, kNoOp},
                 .index = {counter.offset},
                 .ref = counter.buffer,
                 .stored = counter.dtype});
  return nest;
}

// Whether a tile shows a score and whether it is clear, as reductions that are added to the nest.
struct TileTests {
  OpId is_shown, is_clear;
  bool walks_sides;  // and not every point
};

// The least and greatest of each value along a tile's sides do, unless one varies along both.
TileTests add_tile_tests(const TiledAttention& tiled, Body& body) {
  TileBounds bounds = tiled.bounds_in(body, TileBounds::Lines::ByReduction);
  const TileTests by_sides{bounds.of_condition(tiled.masks.is_shown).high,
                           bounds.of_condition(tiled.masks.is_clear).low, true};
  if (!bounds.has_guessed()) return by_sides;
  const auto reduced = [&](Reducer reducer, OpId condition) {
    return body.add({.kind = OpKind::Reduce,
                     .dtype = DType::Bool,
                     .args = {condition, kNoOp, kNoOp},
                     .ref = static_cast<int>(reducer)});
  };
  return {reduced(Reducer::Max, tiled.masks.is_shown), reduced(Reducer::Min, tiled.masks.is_clear),
          false};
}

// Judges each tile once for all the heads that share its masks.
LoopNest survey_of(const TiledAttention& tiled, Workspaces& workspaces, TileQueue& queue) {
  LoopNest from = tiled.nest;
  const TileTests tests = add_tile_tests(tiled, from.body);
  const std::vector<Placement> placements = place(from);
  const uint64_t varying =
      placements[tiled.masks.is_shown].axes | placements[tiled.masks.is_clear].axes;
  LoopNest shape;
  std::vector<Expr> axes(from.rank() + 1), numbers;
  const auto keep = [&](int axis) {
    if ((varying & TiledAttention::bit(axis)) == 0) return;
    axes[axis] = Expr::axis(shape.rank(), from.extents[axis]);
    shape.extents.push_back(from.extents[axis]);
    if (axis != tiled.row && axis != tiled.key) numbers.push_back(from.axes()[axis]);
  };
  for (int axis = 0; axis <= tiled.row_tile; ++axis) keep(axis);
  keep(tiled.key_tile);
  shape.outer_rank = shape.rank();
  const auto keep_inside = [&](int axis, int tile, const Expr& length) {
    const Expr& side = from.extents[axis];
    if (tests.walks_sides && shape.rank() > shape.outer_rank) {
      axes[axis] = min(shape.axes()[shape.outer_rank], side - 1);
    } else {
      keep(axis);
    }
    if (mod(length, side) != 0 && axes[axis] != 0)
      axes[axis] = min(axes[axis], length - 1 - axes[tile] * side);
  };
  FERRITE_ASSERT(is_at_most(from.extents[tiled.key], from.extents[tiled.row]));
  keep_inside(tiled.row, tiled.row_tile, tiled.rows);
  keep_inside(tiled.key, tiled.key_tile, tiled.keys);

  NestPart survey(from, std::move(shape), std::move(axes));
  survey.copy({tests.is_shown, tests.is_clear});
  Body& body = survey.body();
  const auto flag = [&](OpId holds, int value) {
    return body.apply(OpKind::Select, survey[holds], body.integer(DType::I32, value),
                      body.integer(DType::I32, 0));
  };
  const OpId shown = flag(tests.is_shown, kTileIsShown), clear = flag(tests.is_clear, kTileIsClear);
  const Spill states = workspaces.add(DType::I32, numbers);
  survey.store(states, body.apply(OpKind::Or, shown, clear));
  queue.survey = states.buffer;
  queue.survey_offset = states.offset;
  return survey.nest();
}

}  // namespace

QueuePreparation prepare_tile_queue(const LoopNest& nest, const Tiling& tiling,
                                    Workspaces& workspaces) {
  const TiledAttention tiled(nest, tiling.tile.at(0), tiling.tile.at(1));
  QueuePreparation made;
  if (tiled.wants_survey) made.nests.push_back(survey_of(tiled, workspaces, made.queue));
  if (!is_at_most(tiled.items(), tiling.programs.at(0))) {
    const Spill counter = workspaces.add(DType::I32, {});
    made.nests.push_back(zeroing(counter));
    made.queue.counter = counter.buffer;
  }
  return made;
}

}  // namespace ferrite
