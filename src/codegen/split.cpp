#include "codegen/split.h"

#include <algorithm>

#include "codegen/activation_staging.h"
#include "codegen/attention_slices.h"
#include "codegen/column_sums.h"
#include "codegen/neighbours.h"
#include "codegen/one_pass.h"
#include "codegen/operand_packing.h"
#include "codegen/row_block_sums.h"
#include "codegen/scan_chunks.h"
#include "codegen/slices.h"
#include "codegen/split_k.h"
#include "codegen/tile_queue.h"
#include "ir/attention_nest.h"
#include "ir/axes.h"
#include "ir/unroll.h"
#include "support/error.h"

namespace ferrite {
namespace {

// Merges the axes that packs run along: the inner ones of a Row, else the outer ones.
LoopNest flattened(const LoopNest& nest, Skeleton skeleton) {
  const bool inner = skeleton == Skeleton::Row;
  const std::span<const Expr> group = inner ? nest.inner() : nest.outer();
  if (group.size() < 2) return nest;
  const int first = inner ? nest.outer_rank : 0;
  std::vector<Expr> extents = nest.extents;
  extents.erase(extents.begin() + first + 1, extents.begin() + first + std::ssize(group));
  extents[first] = product(group);
  std::vector<Expr> axes = make_axes(extents);
  const std::vector<Expr> coordinates = delinearize(axes[first], group);
  axes.insert(axes.erase(axes.begin() + first), coordinates.begin(), coordinates.end());
  return reindexed(nest, std::move(extents), inner ? nest.outer_rank : 1, std::move(axes));
}

// Whether nothing is left that needs the inner axes to be inner.
bool is_elementwise(const LoopNest& nest) {
  const std::vector<Placement> placements = place(nest);
  const std::vector<OpId> writes = writes_of(nest.body);
  return !nest.body.has(OpKind::Reduce) && !nest.body.has(OpKind::Scan) &&
         std::all_of(writes.begin(), writes.end(),
                     [&](OpId id) { return placements[id].level == Level::Element; });
}

class Splitter {
 public:
  Splitter(int first_workspace, const Tiler& tiler) : workspaces_(first_workspace), tiler_(tiler) {}

  void add(LoopNest nest, Tiling tiling) {
    if (tiling.unrolls_rows) nest = normalized(with_rows_unrolled(nest));
    if (!tiling.neighbours.empty()) nest = with_neighbours_jammed(nest, tiling.neighbours);
    if (tiling.tile_queue) return add_queued(nest, tiling);
    if (is_attention(nest) && tiling.slices != 1) return add_sliced_attention(nest, tiling);
    if (tiling.summed_rows > 0) return add_by_row_blocks(nest, tiling);
    if (tiling.depth_slices > 1) return add_split_k(nest, tiling);
    if (const auto matmul = Contraction::of(nest); matmul && !matmul->statistics.empty())
      return add_staged(nest, *matmul, tiling);
    const bool has_columns = nest.body.has(OpKind::ColumnSum);
    if (has_columns && !tiling.column_sums) return add_peeled(nest, tiling);
    if (tiling.scan_chunk > 0) return add_chunked(nest, tiling.scan_chunk);
    if (tiling.last_axis_last) return add_by_last_axis(nest);
    if (tiling.packs_operands) {
      PackedOperands parts = pack_operands(nest, tiling.skeleton, workspaces_);
      for (const LoopNest& packing : parts.packings) add_derived(packing);
      nest = std::move(parts.rest);
    }
    if (!tiling.jam.empty()) nest = unrolled(nest, tiling.jam);
    if (tiling.last_outer_axis >= 0) nest = with_last_outer_axis(nest, tiling.last_outer_axis);
    if (tiling.flat) nest = flattened(nest, tiling.skeleton);
    if (!has_columns && (tiling.column_sums || !can_slice(nest))) {
      tiling.slices = 1;
      tiling.column_sums = false;
    }
    const bool slices_rows = !has_columns && tiling.slices != 1;
    if (!tiling.persistent || slices_rows) nest = with_one_pass_reducers(nest);

    if (has_columns) {
      RowsAndColumns parts = accumulate_column_sums(nest, tiling.slices, workspaces_);
      phases_.push_back({std::move(parts.rows), tiling});
      add_merge(parts.columns);
    } else if (slices_rows) {
      SlicedNest parts = slice_rows(nest, tiling.slices, tiling.skeleton, workspaces_);
      for (SlicedPass& pass : parts.passes) {
        phases_.push_back({std::move(pass.partial), tiling});
        add_merge(pass.merge);
      }
      if (parts.rest) add_derived(*parts.rest);
    } else {
      phases_.push_back({std::move(nest), tiling});
    }
  }

  Schedule finish() { return {std::move(phases_), workspaces_.list()}; }

 private:
  void add_derived(const LoopNest& nest) {
    const LoopNest simple = normalized(nest);
    add(simple, tiler_(simple));
  }

  // A merge is small, and slicing it again would never end.
  void add_merge(const LoopNest& nest) {
    const LoopNest simple = normalized(nest);
    Tiling tiling = tiler_(simple);
    tiling.slices = 1;
    add(simple, tiling);
  }

  void add_staged(const LoopNest& nest, const Contraction& matmul, const Tiling& tiling) {
    const int first = workspaces_.next_buffer();
    Workspaces on_chip(first);
    StagedActivations parts =
        stage_activations(nest, matmul, tiling.stages_on_chip ? on_chip : workspaces_);
    FERRITE_ASSERT(!tiling.stages_on_chip || tiling.slices == 1, tiling);
    if (!tiling.stages_on_chip) add_derived(parts.staging);
    add(std::move(parts.rest), tiling);
    if (tiling.stages_on_chip)
      phases_.back().prologue = {std::move(parts.staging), first, on_chip.list()};
  }

  void add_queued(const LoopNest& nest, const Tiling& tiling) {
    const QueuePreparation before = prepare_tile_queue(nest, tiling, workspaces_);
    for (const LoopNest& part : before.nests) add_derived(part);
    phases_.push_back({.nest = nest, .tiling = tiling, .queue = before.queue});
  }

  void add_sliced_attention(const LoopNest& nest, const Tiling& tiling) {
    SlicedPass pass = slice_attention(nest, tiling.slices, workspaces_);
    phases_.push_back({std::move(pass.partial), tiling});
    add_merge(pass.merge);
  }

  void add_by_row_blocks(const LoopNest& nest, const Tiling& tiling) {
    RowsAndColumns parts = sum_by_row_blocks(nest, tiling.summed_rows, workspaces_);
    phases_.push_back({std::move(parts.rows), tiling});
    add_merge(parts.columns);
  }

  void add_split_k(const LoopNest& nest, const Tiling& tiling) {
    SlicedPass pass = split_k(nest, tiling.depth_slices, workspaces_);
    phases_.push_back({std::move(pass.partial), tiling});
    add_derived(pass.merge);
  }

  void add_by_last_axis(const LoopNest& nest) {
    const SlicedNest parts = slice_by_last_axis(with_one_pass_reducers(nest), workspaces_);
    for (const SlicedPass& pass : parts.passes) {
      add_derived(pass.partial);
      add_merge(pass.merge);
    }
    if (parts.rest) add_derived(*parts.rest);
  }

  void add_chunked(const LoopNest& nest, int length) {
    const ChunkedScan parts = chunk_scan(nest, length, workspaces_);
    for (const LoopNest* part : {&parts.totals, &parts.carries, &parts.chunks}) add_derived(*part);
  }

  void add_peeled(const LoopNest& nest, const Tiling& tiling) {
    RowsAndColumns parts = peel_column_sums(nest, workspaces_);
    if (parts.columns_first) add_derived(parts.columns);
    if (!is_elementwise(parts.rows)) {
      add(parts.rows, tiling);
    } else if (parts.rows.body.size() > 0) {
      parts.rows.outer_rank = parts.rows.rank();
      add_derived(parts.rows);
    }
    if (!parts.columns_first) add_derived(parts.columns);
  }

  Workspaces workspaces_;
  const Tiler& tiler_;
  std::vector<Phase> phases_;
};

}  // namespace

Schedule make_schedule(const LoopNest& nest, const Tiling& tiling, int first_workspace,
                       const Tiler& tiler) {
  Splitter splitter(first_workspace, tiler);
  splitter.add(pruned(nest), tiling);
  return splitter.finish();
}

Expr slices_to_fill(const Chip& chip, int per_core, const Expr& tasks, const Expr& work,
                    int64_t least_work) {
  // Rounded down: a few tasks too many would cost a whole further round.
  const Expr wanted = floor_div(int64_t{chip.cores} * per_core, max(tasks, 1));
  return max(min(wanted, floor_div(work, least_work)), 1);
}

}  // namespace ferrite
