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

void load_group_bounds(GemmText& text, const std::string& group) {
  KernelText& kernel = text.kernel;
  const GemmGroups& groups = *text.gemm.groups;
  text.out.line("const idx i", int{kBatchAxis}, " = ", group, ";");
  Strip strip(kernel, {.packing = Packing(kernel.nest, kernel.assumptions, 0, 1)});
  strip.run({groups.start, groups.length});
  text.out.line("group_start = ", strip.value(groups.start),
                ", group_length = ", strip.value(groups.length), ";");
}

// Only the device knows how many rows each group has, so a walk passes through them, counting
// tiles.
void advance_to_group(GemmText& text) {
  SourceWriter& out = text.out;
  out.open("while (tile >= group_end && next_group < ",
           text.kernel.count(text.kernel.nest.extents[kBatchAxis]), ")");
  load_group_bounds(text, "next_group++");
  out.line("down = (group_length + ", cluster_rows(text) - 1, ") / ", cluster_rows(text), ";");
  out.line("group_end += down * across;");
  out.close();
  out.line("if (tile >= group_end) break;");
}

bool sorts_groups(const GemmText& text) {
  const Expr& groups = text.kernel.nest.extents[kBatchAxis];
  return text.gemm.is_grouped_along(kDepthAxis) && groups.is_constant() &&
         groups.constant() <= kMostSortedGroups;
}

// An empty group takes a step too, of zeros.
void declare_group_steps(GemmText& text) {
  text.out.open();
  load_group_bounds(text, "batch");
  text.out.close();
  text.out.line("const u32 steps = group_length > 0 ? (group_length - 1) / ", text.line(),
                " + 1 : 1;");
}

}  // namespace

Expr tile_count(const GemmText& text) {
  return text.kernel.nest.extents[kBatchAxis] * tiles_down(text) * tiles_across(text);
}

Expr block_count(const GemmShape& shape, const Expr& tiles) {
  return min(tiles, shape.blocks / shape.cluster) * shape.cluster;
}

void sort_groups(GemmText& text) {
  if (!sorts_groups(text)) return;
  SourceWriter& out = text.out;
  const Expr& groups = text.kernel.nest.extents[kBatchAxis];
  out.line("u32* const lengths = reinterpret_cast<u32*>(shared + ", text.shared.group_tables, ");");
  out.line("u32* const group_order = lengths + ", kMostSortedGroups, ";");
  out.open("if (threadIdx.x < ", groups, ")");
  out.line("u32 group_start = 0, group_length = 0;");
  load_group_bounds(text, "threadIdx.x");
  out.line("lengths[threadIdx.x] = group_length;");
  out.close();
  out.line("order_longest_first(group_order, lengths, ", groups, ");");
}

void start_tile_walk(SourceWriter& out, const GemmShape& shape, const std::string& phase) {
  const std::string later = phase.empty() ? "" : times(phase, shape.blocks / shape.cluster);
  out.line("u32 tile = ", sum_of({cat("blockIdx.x / ", shape.cluster), later}), ";");
}

void close_tile_loop(GemmText& text) {
  text.out.close();
  if (!text.gemm.groups) text.out.line("tile -= ", text.kernel.count(tile_count(text)), ";");
}

void open_tile_loop(GemmText& text, int period) {
  KernelText& kernel = text.kernel;
  SourceWriter& out = text.out;
  const bool counts_tiles = text.gemm.is_grouped_along(kRowAxis);
  const int cluster = text.shape.cluster, clusters = text.shape.blocks / cluster;
  out.line("const u32 across = ", kernel.count(tiles_across(text)), ";");
  if (text.gemm.groups) out.line("u32 group_start = 0, group_length = 0;");
  out.line(counts_tiles ? "u32 next_group = 0, group_end = 0, down = 0;"
                        : cat("const u32 down = ", kernel.count(tiles_down(text)), ";"));
  out.line("#pragma unroll 1");
  out.open("for (; ", counts_tiles ? "" : cat("tile < ", kernel.count(tile_count(text))),
           "; tile += ", period * clusters, ")");
  if (counts_tiles) advance_to_group(text);
  std::string number = counts_tiles ? "tile + down * across - group_end" : "tile";
  std::string batch = counts_tiles ? "next_group - 1" : "place.batch";
  if (sorts_groups(text)) {
    number = cat("back_and_forth(tile, ", clusters, ", ", kernel.count(tile_count(text)), ")");
    batch = "group_order[place.batch]";
  }
  out.line("const TilePlace place = place_tile<", kBandRows / cluster_rows(text), ">(", number,
           ", down, across);");
  out.line("const u32 batch = ", batch, ";");
  out.line("const u32 first_row = (place.row * ", cluster, " + rank) * ", text.shape.rows,
           ", first_column = place.column * ", text.width(), ";");
  if (text.gemm.is_grouped_along(kDepthAxis)) declare_group_steps(text);
}

}  // namespace ferrite::cuda
