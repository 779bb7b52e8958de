#include <algorithm>

#include "support/error.h"
#include "targets/cuda/emit/skeletons.h"
#include "targets/cuda/emit/sweeps.h"

namespace ferrite::cuda {
namespace {

// The packs are numbered through the whole nest, and a block takes a run of them.
Expr write_dense(KernelText& kernel) {
  const LoopNest& nest = kernel.nest;
  const Tiling& tiling = kernel.tiling;
  std::vector<Expr> extents = nest.extents;
  if (!extents.empty()) extents.back() = floor_div(extents.back(), tiling.lanes);
  const Expr packs = product(extents);
  const Expr blocks = ceil_div(packs, kernel.block_threads() * tiling.unroll);

  if (blocks != 1) kernel.out.line("const uidx slice = ", kernel.block, ";");
  Points points{Packing(nest, kernel.assumptions, nest.rank() - 1, tiling.lanes), tiling.unroll};
  const Stretch stretch{.threads = kernel.block_threads(),
                        .thread = "threadIdx.x",
                        .packs = packs,
                        .one_step = true,
                        .slices = blocks};
  std::string no_loop;
  const std::string position = walk_stretches(kernel, stretch, points, no_loop);
  points.coordinates =
      kernel.coordinates(position, axis_range(0, nest.rank()), extents, tiling.lanes);
  points.interleaves = true;
  points.is_whole_warp = cat("(uidx(", position, ") | 31) < uidx(", kernel.count(packs), ")");
  const OpId mask = points.packing.common_mask();
  Strip strip(kernel, std::move(points));
  if (mask != kNoOp) strip.skip_unless(mask);
  strip.run(writes_of(nest.body));
  return blocks;
}

// A thread takes a tile of `unroll` by `lanes` points, and so can read along either side with wide
// accesses: the transposition happens in its registers.
Expr write_tiles(KernelText& kernel) {
  const LoopNest& nest = kernel.nest;
  const Tiling& tiling = kernel.tiling;
  const int last = nest.rank() - 1;
  const int down = tiling.tile_axis;
  SourceWriter& out = kernel.out;

  std::vector<Expr> blocks = nest.extents;
  blocks[last] = ceil_div(blocks[last], tiling.inner_threads * tiling.lanes);
  blocks[down] = ceil_div(blocks[down], tiling.outer_threads * tiling.unroll);
  kernel.write(kernel.coordinates(kernel.block, axis_range(0, nest.rank()), blocks));

  // A warp is a few threads each way, so that both kinds of access fill whole sectors.
  const int warp_width = std::min(std::max({kWarp / tiling.lanes, 8, kWarp / tiling.outer_threads}),
                                  tiling.inner_threads);
  const int warp_height = kWarp / warp_width;
  const int warps_across = tiling.inner_threads / warp_width;
  out.line("const uidx warp = threadIdx.x / 32, lane = threadIdx.x % 32;");
  out.line("const uidx x = (i", last, " * ", tiling.inner_threads, " + warp % ", warps_across,
           " * ", warp_width, " + lane % ", warp_width, ") * ", tiling.lanes, ";");
  out.line("const uidx y = (i", down, " * ", tiling.outer_threads, " + warp / ", warps_across,
           " * ", warp_height, " + lane / ", warp_width, ") * ", tiling.unroll, ";");

  const std::string row = tiling.unroll > 1 ? "y + u" : "y";
  const std::string height = kernel.count(nest.extents[down]);
  Points points{Packing(nest, kernel.assumptions, last, tiling.lanes), tiling.unroll};
  points.coordinates = {cat("const idx i", down, " = ", row, ", i", last, " = x;")};
  points.present = cat("x < ", kernel.count(nest.extents[last]), " && y < ", height);
  if (kernel.assumptions.divides(tiling.unroll, nest.extents[down])) {
    points.across.emplace(nest, kernel.assumptions, down, tiling.unroll);
  } else {
    points.live = cat(row, " < ", height);
  }
  Strip(kernel, std::move(points)).run(writes_of(nest.body));
  return product(blocks);
}

}  // namespace

Expr write_map(KernelText& kernel) {
  const LoopNest& nest = kernel.nest;
  const Tiling& tiling = kernel.tiling;
  const bool whole_packs =
      kernel.assumptions.divides(tiling.lanes, nest.extents.empty() ? 1 : nest.extents.back());
  if (tiling.tile_axis >= 0) {
    FERRITE_ASSERT(whole_packs, tiling);
    return write_tiles(kernel);
  }
  return whole_packs && tiling.outer_threads == 1 ? write_dense(kernel) : write_rows(kernel);
}

}  // namespace ferrite::cuda
