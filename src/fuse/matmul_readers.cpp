#include "fuse/matmul_readers.h"

#include <algorithm>

#include "fuse/matmul_statistics.h"
#include "fuse/merge.h"
#include "ir/axes.h"
#include "ir/unroll.h"
#include "sym/polynomial.h"

namespace ferrite {
namespace {

constexpr int kProductColumns = 2;  // the axis

std::vector<Expr> offsets_read(const LoopNest& host, const LoopNest& reader) {
  std::vector<Expr> offsets;
  for (const Op& op : reader.body) {
    const auto feeds = [&](const Op& store) { return store.writes() && store.ref == op.ref; };
    if (op.kind == OpKind::Load && std::ranges::any_of(host.body, feeds))
      offsets.push_back(op.index[0]);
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
    if (op.kind == OpKind::Reduce || op.kind == OpKind::Scan || op.is_atomic() ||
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
  if (!extent.is_constant() || extent.constant() % (2 * run) != 0 || nest.body.has_atomics() ||
      nest.body.has(OpKind::SumOverRows)) {
    return std::nullopt;
  }
  const LoopNest split = with_axis_split(with_axis_split(nest, axis, run), axis, 2);
  std::vector<int> factors(split.rank(), 1);
  factors[axis + 1] = 2;
  return unrolled(split, factors);
}

// The reader as a map with a point for each of the product's.
std::optional<LoopNest> as_map_over(const LoopNest& host, const LoopNest& reader) {
  if (reader.has_inner()) return with_sums_over_rows(host, reader);
  const Expr& columns = host.extents[kProductColumns];
  if (!columns.is_constant() || product(reader.extents) != product(host.outer()) * 2 ||
      reader.extents.back() != columns * 2) {
    return reader;
  }
  const auto halves = with_runs_paired(reader, reader.rank() - 1, columns.constant());
  return halves ? std::optional(normalized(*halves)) : std::nullopt;
}

}  // namespace

std::optional<LoopNest> with_reader(const Program& program, const LoopNest& host,
                                    const LoopNest& reader) {
  const auto map = as_map_over(host, reader);
  return map ? merge(program, host, *map).nest : std::nullopt;
}

std::optional<LoopNest> with_reader_of_pairs(const Program& program, const LoopNest& host,
                                             const LoopNest& reader) {
  const std::vector<Expr> offsets = offsets_read(host, reader);
  if (reader.has_inner() || offsets.size() < 2) return {};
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

std::optional<PeeledReader> peel_stored_elements(const LoopNest& host, const LoopNest& reader) {
  const Body& body = reader.body;
  const std::vector<Placement> placements = place(reader);
  std::vector<OpId> early = writes_of(body);
  std::erase_if(early, [&](OpId id) {
    return body[id].kind != OpKind::Store || body[id].mask != kNoOp || placements[id].pass > 0 ||
           body[id].index[0].mentions().loaded ||
           body[id].index[0].mentions().axes != (reader.outer_mask() | reader.inner_mask());
  });
  if (!reader.has_inner() || early.empty() || body.has(OpKind::Scan)) return std::nullopt;

  PeeledReader parts{{reader.extents, reader.rank(), {}}, {reader.extents, reader.outer_rank, {}}};
  Copier to_map(body, parts.map.axes()), to_rest(body, parts.rest.axes());
  for (const OpId store : early) to_map.copy(store, parts.map.body);
  for (OpId id = 0; id < body.size(); ++id) {
    if (std::ranges::count(early, id) > 0) continue;
    const auto holder = std::ranges::find_if(early, [&](OpId store) {
      const DType type = body[store].stored;
      if (!is_narrow_float(type)) return body[store].args[0] == id;
      return body[id].kind == OpKind::Round && body[id].stored == type &&
             body[id].args[0] == body[store].args[0];
    });
    to_rest.bind(id,
                 parts.rest.body.add(holder == early.end() ? to_rest.translate(id)
                                                           : Op{.kind = OpKind::Load,
                                                                .dtype = body[id].dtype,
                                                                .index = body[*holder].index,
                                                                .ref = body[*holder].ref,
                                                                .stored = body[*holder].stored}));
  }
  parts = {normalized(parts.map), normalized(pruned(parts.rest))};
  return offsets_read(host, parts.rest).empty() ? std::optional(parts) : std::nullopt;
}

std::optional<PeeledReader> peel_sum_of_products(Program& program, const LoopNest& host,
                                                 const LoopNest& reader) {
  const Body& body = reader.body;
  const auto is_product = [&](OpId id) {
    const Op& load = body[id];
    const auto feeds = [&](const Op& store) { return store.writes() && store.ref == load.ref; };
    return load.kind == OpKind::Load && load.inputs().empty() &&
           std::ranges::any_of(host.body, feeds);
  };
  const auto sum = std::ranges::find_if(body, [&](const Op& op) {
    return op.kind == OpKind::Add && is_product(op.args[0]) && is_product(op.args[1]);
  });
  if (!reader.has_inner() || sum == body.end()) return std::nullopt;
  const auto sum_id = static_cast<OpId>(sum - body.begin());
  Op access = body[sum->args[0]];
  const TensorType type = program.type_of(access.ref);
  if (access.index != body[sum->args[1]].index || product(reader.extents) != type.elements())
    return std::nullopt;
  access.ref = add_buffer(program, type.device, type.dtype, type.elements());

  PeeledReader parts{{reader.extents, reader.rank(), {}}, {reader.extents, reader.outer_rank, {}}};
  Copier to_rest(body, parts.rest.axes());
  for (OpId id = 0; id < body.size(); ++id)
    to_rest.bind(id, parts.rest.body.add(id == sum_id ? access : to_rest.translate(id)));
  access.kind = OpKind::Store;
  access.args[0] = Copier(body, parts.map.axes()).copy(sum_id, parts.map.body);
  parts.map.body.add(access);
  parts = {normalized(parts.map), normalized(pruned(parts.rest))};
  return offsets_read(host, parts.rest).empty() ? std::optional(parts) : std::nullopt;
}

}  // namespace ferrite
