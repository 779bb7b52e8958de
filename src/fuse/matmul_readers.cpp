#include "fuse/matmul_readers.h"

#include <algorithm>

#include "fuse/merge.h"
#include "ir/axes.h"
#include "ir/unroll.h"
#include "sym/polynomial.h"

namespace ferrite {
namespace {

constexpr int kProductColumns = 2;  // the axis

std::vector<Expr> offsets_read(const LoopNest& host, const LoopNest& reader) {
  const BufferId product = host.body[writes_of(host.body).front()].ref;
  std::vector<Expr> offsets;
  for (const Op& op : reader.body) {
    if (op.kind == OpKind::Load && op.ref == product) offsets.push_back(op.index[0]);
  }
  return offsets;
}

// The reduction as a map, if its rows are the product's columns and it only adds them up.
std::optional<LoopNest> with_sums_over_rows(const LoopNest& host, const LoopNest& reader) {
  const std::vector<Expr> offsets = offsets_read(host, reader);
  if (reader.outer_rank != 1 || reader.extents[0] != host.extents[kProductColumns] ||
      offsets.size() != 1 || stride_of(offsets[0], 0) != Expr(1)) {
    return std::nullopt;
  }
  const std::vector<Placement> placements = place(reader);
  LoopNest map{reader.extents, reader.rank(), {}};
  Copier copier(reader.body, map.axes());
  for (OpId id = 0; id < reader.body.size(); ++id) {
    Op op = copier.translate(id);
    const bool is_sum = op.kind == OpKind::Reduce && op.reducer() == Reducer::Sum &&
                        op.dtype == DType::F32 && placements[id].pass == 1;
    if (is_sum) op = {.kind = OpKind::SumOverRows, .args = op.args};
    if (op.kind == OpKind::Reduce || op.kind == OpKind::Scan || op.kind == OpKind::AtomicAdd ||
        placements[id].level == Level::Column ||
        (placements[id].level == Level::Element && placements[id].pass > 0)) {
      return std::nullopt;
    }
    copier.bind(id, map.body.add(std::move(op)));
  }
  return map;
}

// The axis becomes three: pairs of runs, an axis of one point, and a run. The body does both runs.
std::optional<LoopNest> with_runs_paired(const LoopNest& nest, int axis, int64_t run) {
  const Expr& extent = nest.extents[axis];
  if (!extent.is_constant() || extent.constant() % (2 * run) != 0) return std::nullopt;
  const LoopNest split = with_axis_split(with_axis_split(nest, axis, run), axis, 2);
  std::vector<int> factors(split.rank(), 1);
  factors[axis + 1] = 2;
  return unrolled(split, factors);
}

}  // namespace

std::optional<LoopNest> with_reader(const Program& program, const LoopNest& host,
                                    const LoopNest& reader) {
  const auto map = reader.has_inner() ? with_sums_over_rows(host, reader) : reader;
  return map ? merge(program, host, *map).nest : std::nullopt;
}

std::optional<LoopNest> with_reader_of_pairs(const Program& program, const LoopNest& host,
                                             const LoopNest& reader) {
  const std::vector<Expr> offsets = offsets_read(host, reader);
  if (reader.has_inner() || reader.body.has(OpKind::AtomicAdd) || offsets.size() < 2) return {};
  int64_t run = kNoUpperBound;
  for (const Expr& offset : std::span(offsets).subspan(1)) {
    const Expr apart = offset - offsets[0];
    if (!apart.is_constant()) return std::nullopt;
    if (apart != 0) run = std::min(run, std::abs(apart.constant()));
  }
  if (run == kNoUpperBound) return std::nullopt;
  const std::optional<LoopNest> pairs = with_runs_paired(host, kProductColumns, run);
  std::optional<LoopNest> guest = reader;
  // With a point for each column, the reader picks between the two by masks, which then fold.
  if (product(reader.extents) == product(host.outer())) {
    guest = with_runs_paired(reader, reader.rank() - 1, run);
    if (guest) guest = normalized(*guest);
  }
  const auto both = pairs && guest ? merge(program, *pairs, *guest).nest : std::nullopt;
  if (!both) return std::nullopt;
  std::vector<Expr> extents = host.extents;
  extents[kProductColumns] = floor_div(extents[kProductColumns], 2);
  std::vector<Expr> axes = make_axes(extents);
  const Expr pair = axes[kProductColumns];
  axes[kProductColumns] = mod(pair, run);
  axes.insert(axes.begin() + kProductColumns, {floor_div(pair, run), 0});
  return reindexed(*both, std::move(extents), host.outer_rank, std::move(axes));
}

}  // namespace ferrite
