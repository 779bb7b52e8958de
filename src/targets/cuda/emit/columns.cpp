#include "support/error.h"
#include "targets/cuda/emit/skeletons.h"
#include "targets/cuda/emit/sweeps.h"

namespace ferrite::cuda {

Expr write_columns(KernelText& kernel) {
  const LoopNest& nest = kernel.nest;
  const Tiling& tiling = kernel.tiling;
  SourceWriter& out = kernel.out;
  const int width = tiling.outer_threads;
  const int height = tiling.inner_threads;
  FERRITE_ASSERT(
      nest.outer_rank > 0 && kernel.assumptions.divides(tiling.lanes, nest.outer().back()), tiling);

  std::vector<Expr> extents(nest.outer().begin(), nest.outer().end());
  extents.back() = floor_div(extents.back(), tiling.lanes);
  const Expr packs = product(extents);
  const Expr groups = ceil_div(packs, width);

  declare_column_scratch(kernel, width, tiling.lanes);
  std::string group = cat("uidx(", kernel.block, ")");
  if (nest.slicing == Slicing::Inner) {
    out.line("const uidx slice = ", kernel.indices.quotient(kernel.block, groups), ";");
    out.line("const idx i", nest.rank(), " = slice;");
    group = cat("uidx(", kernel.indices.remainder(kernel.block, groups), ")");
  }
  out.line("const uidx pack = ", times(group, width), " + threadIdx.x % ", width, ";");
  if (height > 1) out.line("const uidx thread = threadIdx.x / ", width, ";");
  kernel.write(kernel.coordinates("pack", axis_range(0, nest.outer_rank), extents, tiling.lanes));

  const Packing packing(nest, kernel.assumptions, nest.outer_rank - 1, tiling.lanes);
  const bool fits = groups * width == packs;
  Strip row(kernel, {.packing = packing,
                     .suffix = "_row",
                     .present = fits ? "" : cat("pack < ", kernel.count(packs))});

  Points points{.packing = packing, .packs = tiling.unroll, .own_axes = nest.inner_mask()};
  const Stretch stretch{.threads = height,
                        .thread = height > 1 ? "thread" : "",
                        .packs = product(nest.inner()),
                        .one_step = tiling.persistent,
                        .slices = nest.slices};
  RowWalk walk;
  points.coordinates = kernel.coordinates(walk_stretches(kernel, stretch, points, walk.loop),
                                          axis_range(nest.outer_rank, nest.rank()), nest.inner());
  walk.strips.emplace_back(kernel, std::move(points));

  const Merger merge = [&](const std::vector<OpId>& reduces) {
    if (height == 1) return;
    for (const OpId id : reduces)
      out.line(merge_columns(kernel, width, tiling.lanes, cat("a", id)));
  };
  write_sweeps(kernel, row, walk, merge, height > 1 ? "thread == 0" : "");
  return groups * nest.slices;
}

}  // namespace ferrite::cuda
