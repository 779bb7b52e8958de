#include "codegen/tile_queue.h"

#include "codegen/tiled_attention.h"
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

// Evaluates the masks at every point of every tile, once for all the heads that share them.
LoopNest survey_of(const TiledAttention& tiled, Workspaces& workspaces, TileQueue& queue) {
  const LoopNest& from = tiled.nest;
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
    keep(axis);
    const Expr& side = from.extents[axis];
    if (mod(length, side) != 0 && axes[axis] != 0)
      axes[axis] = min(axes[axis], length - 1 - axes[tile] * side);
  };
  keep_inside(tiled.row, tiled.row_tile, tiled.rows);
  keep_inside(tiled.key, tiled.key_tile, tiled.keys);

  NestPart survey(from, std::move(shape), std::move(axes));
  survey.copy({tiled.masks.is_shown, tiled.masks.is_clear});
  Body& body = survey.body();
  const auto flag = [&](Reducer reducer, OpId condition, int value) {
    const OpId holds = body.add({.kind = OpKind::Reduce,
                                 .dtype = DType::Bool,
                                 .args = {survey[condition], kNoOp, kNoOp},
                                 .ref = static_cast<int>(reducer)});
    return body.apply(OpKind::Select, holds, body.integer(DType::I32, value),
                      body.integer(DType::I32, 0));
  };
  const OpId shown = flag(Reducer::Max, tiled.masks.is_shown, kTileIsShown);
  const OpId clear = flag(Reducer::Min, tiled.masks.is_clear, kTileIsClear);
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
