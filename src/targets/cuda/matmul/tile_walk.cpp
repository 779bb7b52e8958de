#include "targets/cuda/matmul/tile_walk.h"

namespace ferrite::cuda {
namespace {

constexpr int kBandRows = 2048;  // see place_tile

int cluster_rows(const GemmText& text) { return text.shape.rows * text.shape.cluster; }

Expr tiles_down(const GemmText& text) {
  return ceil_div(text.kernel.nest.extents[kRowAxis], cluster_rows(text));
}

Expr tiles_across(const GemmText& text) {
  return ceil_div(text.kernel.nest.extents[kColumnAxis], text.width());
}

// Of a grouped matmul, a bound.
Expr tile_count(const GemmText& text) {
  return text.kernel.nest.extents[kBatchAxis] * tiles_down(text) * tiles_across(text);
}

// Only the device knows the groups' lengths, so each walk passes through them, counting tiles.
void advance_to_group(GemmText& text, const RowGroups& groups) {
  KernelText& kernel = text.kernel;
  SourceWriter& out = text.out;
  const std::string count = kernel.count(kernel.nest.extents[kBatchAxis]);
  out.open("while (tile >= group_end && next_group < ", count, ")");
  out.line("const idx i", int{kBatchAxis}, " = next_group++;");
  Strip strip(kernel, {.packing = Packing(kernel.nest, kernel.assumptions, 0, 1)});
  strip.run({groups.start, groups.length});
  out.line("group_start = ", strip.value(groups.start),
           ", group_length = ", strip.value(groups.length), ";");
  out.line("down = (group_length + ", cluster_rows(text) - 1, ") / ", cluster_rows(text), ";");
  out.line("group_end += down * across;");
  out.close();
  out.line("if (tile >= group_end) break;");
}

}  // namespace

Expr block_count(const GemmText& text) {
  return min(tile_count(text), text.shape.blocks / text.shape.cluster) * text.shape.cluster;
}

void open_tile_loop(GemmText& text, const std::string& phase, int period) {
  KernelText& kernel = text.kernel;
  SourceWriter& out = text.out;
  const std::optional<RowGroups>& groups = text.gemm.groups;
  const int cluster = text.shape.cluster, clusters = text.shape.blocks / cluster;
  out.line("const u32 across = ", kernel.count(tiles_across(text)), ";");
  out.line(groups ? "u32 next_group = 0, group_end = 0, group_start = 0, group_length = 0, down = 0;"
                  : cat("const u32 down = ", kernel.count(tiles_down(text)), ";"));
  out.line("#pragma unroll 1");
  out.open("for (u32 tile = ",
           sum_of({cat("blockIdx.x / ", cluster), phase.empty() ? "" : times(phase, clusters)}),
           "; ", groups ? "" : cat("tile < ", kernel.count(tile_count(text))),
           "; tile += ", period * clusters, ")");
  if (groups) advance_to_group(text, *groups);
  out.line("const TilePlace place = place_tile<", kBandRows / cluster_rows(text), ">(",
           groups ? "tile + down * across - group_end" : "tile", ", down, across);");
  out.line("const u32 batch = ", groups ? "next_group - 1" : "place.batch", ";");
  out.line("const u32 first_row = (place.row * ", cluster, " + rank) * ", text.shape.rows,
           ", first_column = place.column * ", text.width(), ";");
}

}  // namespace ferrite::cuda
