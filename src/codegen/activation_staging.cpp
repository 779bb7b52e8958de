#include "codegen/activation_staging.h"

#include "ir/axes.h"

namespace ferrite {

StagedActivations stage_activations(const LoopNest& nest, const Contraction& contraction,
                                    Workspaces& workspaces) {
  LoopNest shape = shape_of(nest);
  for (int axis = 0; axis < nest.outer_rank; ++axis) {
    if (((contraction.column_axes >> axis) & 1) != 0)
      shape.extents[axis] = min(nest.extents[axis], 1);
  }
  NestPart staging(nest, shape, shape.axes());
  staging.copy(contraction.activations);
  std::map<OpId, Spill> spills;
  for (const OpId id : contraction.activations) {
    spills[id] = workspaces.add(nest.body[contraction.dots[0]].stored,
                                axes_in(nest, ~contraction.column_axes));
    staging.store(spills[id], staging[id]);
  }
  NestPart rest(nest, shape_of(nest), nest.axes());
  rest.copy(
      writes_of(nest.body), [&](OpId id) { return spills.contains(id); },
      [&](OpId id) { return rest.load(spills[id]); });
  return {normalized(staging.nest()), rest.nest()};
}

}  // namespace ferrite
