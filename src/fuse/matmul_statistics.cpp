#include "fuse/matmul_statistics.h"

#include <algorithm>

#include "codegen/nest_part.h"
#include "fuse/merge.h"
#include "ir/axes.h"
#include "ir/contraction.h"
#include "sym/polynomial.h"

namespace ferrite {
namespace {

constexpr int kReducedColumns = 32;  // in a block
constexpr int kReducedRows = 16;     // likewise, if all of the tensor is reduced

Expr position_in(const LoopNest& nest, int rank) {
  return linearize(std::span<const Expr>(nest.axes()).first(rank),
                   std::span(nest.extents).first(rank));
}

// The stores of elements that need a finished reduction.
std::vector<OpId> late_stores(const LoopNest& nest) {
  const std::vector<Placement> placements = place(nest);
  return ops_where(nest.body, [&](OpId id) {
    return nest.body[id].writes() && placements[id].level == Level::Element &&
           placements[id].pass > 0;
  });
}

bool only_sums_or_takes_maxima(const LoopNest& nest) {
  const std::vector<Placement> placements = place(nest);
  const auto stands_in_way = [&](OpId id) {
    const Op& op = nest.body[id];
    if (op.kind != OpKind::Reduce) {
      return op.kind == OpKind::Scan || op.kind == OpKind::ColumnSum || op.is_atomic() ||
             op.is_check();
    }
    return placements[id].pass > 1 || op.dtype != DType::F32 ||
           (op.reducer() != Reducer::Sum && op.reducer() != Reducer::Max);
  };
  return nest.body.has(OpKind::Reduce) && ops_where(nest.body, stands_in_way).empty();
}

// Each block's result is stored once, and a column of blocks lies together, as a warp holds it.
std::optional<LoopNest> with_blocks_placed(const LoopNest& matmul) {
  const std::vector<Expr> axes = matmul.axes();
  LoopNest placed = shape_of(matmul);
  Copier copier(matmul.body, axes);
  for (OpId id = 0; id < matmul.body.size(); ++id) {
    Op op = copier.translate(id);
    if (op.writes() && placed.body[op.args[0]].kind == OpKind::ReduceColumns) {
      if (op.index[0] != position_in(matmul, matmul.outer_rank)) return std::nullopt;
      const Expr& rows = placed.body[op.args[0]].index[0];
      const Expr down = ceil_div(matmul.extents[1], rows);
      op.index = {(floor_div(axes[2], kReducedColumns) * matmul.extents[0] + axes[0]) * down +
                  floor_div(axes[1], rows)};
    }
    copier.bind(id, placed.body.add(std::move(op)));
  }
  return placed;
}

// A value as the product of one that needs no reduction and one that is the same along its row.
struct ScaledElement {
  OpId element, scale;
};

// bf16 has the range of fp32, so it rounds a value as well before a scale as after it.
std::optional<ScaledElement> factors_of(const LoopNest& norm, const std::vector<Placement>& at,
                                        OpId id, NestPart& to) {
  const Op& op = norm.body[id];
  Body& body = to.body();
  const auto copied = [&](OpId other) {
    to.copy({other});
    return to[other];
  };
  const OpId one = body.constant(DType::F32, 1);
  if (at[id].pass == 0) return ScaledElement{copied(id), one};
  if (at[id].level == Level::Row) return ScaledElement{one, copied(id)};
  if (op.kind == OpKind::Round && op.stored == DType::BF16)
    return factors_of(norm, at, op.args[0], to);
  if (op.kind != OpKind::Mul && op.kind != OpKind::Div) return std::nullopt;
  const auto a = factors_of(norm, at, op.args[0], to), b = factors_of(norm, at, op.args[1], to);
  if (!a || !b) return std::nullopt;
  const OpId element = body.apply(op.kind, a->element, b->element);
  return ScaledElement{element, body.apply(op.kind, a->scale, b->scale)};
}

// The matmul with `unscaled` for its activations, and each product times its row's scale.
std::optional<LoopNest> with_scaled_products(const LoopNest& matmul, BufferId normalised,
                                             BufferId unscaled, BufferId scales) {
  const std::optional<Contraction> contraction = Contraction::of(matmul);
  if (!contraction || contraction->activations.size() != 1) return std::nullopt;
  const Expr row = position_in(matmul, 2), term = matmul.axes()[matmul.rank() - 1];
  LoopNest nest = shape_of(matmul);
  Copier copier(matmul.body, nest.axes());
  for (OpId id = 0; id < matmul.body.size(); ++id) {
    Op op = copier.translate(id);
    const bool is_normalised = op.kind == OpKind::Load && op.ref == normalised;
    if (is_normalised != (id == contraction->activations[0])) return std::nullopt;
    if (is_normalised) {
      if (op.mask != kNoOp || op.index[0] != row * matmul.extents.back() + term) return {};
      op.ref = unscaled;
    }
    OpId value = nest.body.add(std::move(op));
    if (matmul.body[id].multiplies_matrices()) {
      const OpId scale = nest.body.add({.kind = OpKind::Load, .index = {row}, .ref = scales});
      value = nest.body.apply(OpKind::Mul, value, scale);
    }
    copier.bind(id, value);
  }
  return nest;
}

}  // namespace

BufferId add_buffer(Program& program, const Device& device, DType dtype, const Expr& elements) {
  const auto id = static_cast<BufferId>(program.buffers.size());
  program.buffers.push_back(
      {.type = TensorType{dtype, device, {elements}, {1}}, .storage = id, .computed = true});
  return id;
}

// A row stays on chip between its sweeps, but a whole tensor does not.
bool gains_from_block_reductions(const LoopNest& reader) {
  return reader.has_inner() && (reader.outer_rank == 0 || late_stores(reader).empty());
}

std::optional<ReducingMatmul> with_block_reductions(Program& program, const Device& device,
                                                    const LoopNest& host, const LoopNest& reader) {
  const auto blocks = exact_quotient(product(reader.inner()), kReducedColumns);
  const auto across = exact_quotient(host.extents[2], kReducedColumns);
  if (!blocks || !across || product(reader.extents) != product(host.outer()) ||
      !only_sums_or_takes_maxima(reader)) {
    return std::nullopt;
  }
  const Body& body = reader.body;
  const std::vector<Placement> placements = place(reader);
  const int block_rows = reader.outer_rank == 0 ? kReducedRows : 1;
  const Expr down = host.extents[0] * ceil_div(host.extents[1], block_rows);
  const LoopNest map{reader.extents, reader.rank(), {}};
  LoopNest by_blocks{{reader.outer().begin(), reader.outer().end()}, reader.outer_rank, {}};
  by_blocks.extents.push_back(reader.outer_rank == 0 ? down * *across : *blocks);
  std::vector<Expr> row_axes = by_blocks.axes();
  row_axes.resize(reader.outer_rank);
  row_axes.resize(reader.rank() + 1, 0);
  NestPart early(reader, map, map.axes()), rows(reader, by_blocks, row_axes);
  NestPart late(reader, map, map.axes());

  const auto finish = [&](const std::vector<OpId>& roots) {
    const auto is_reduction = [&](OpId id) { return body[id].kind == OpKind::Reduce; };
    rows.copy(roots, is_reduction, [&](OpId id) {
      const BufferId partials = add_buffer(program, device, DType::F32, down * *across);
      early.copy({body[id].args[0]});
      early.store({partials, DType::F32, position_in(reader, reader.rank())},
                  early.body().add({.kind = OpKind::ReduceColumns,
                                    .args = {early[body[id].args[0]], kNoOp, kNoOp},
                                    .index = {block_rows},
                                    .ref = body[id].ref,
                                    .integer = kReducedColumns}));
      // All of a tensor's blocks can be taken in any order.
      Expr block = position_in(by_blocks, by_blocks.rank());
      if (reader.outer_rank > 0) block = mod(block, *across) * down + floor_div(block, *across);
      const OpId part = rows.body().add({.kind = OpKind::Load, .index = {block}, .ref = partials});
      return rows.body().add(
          {.kind = OpKind::Reduce, .args = {part, kNoOp, kNoOp}, .ref = body[id].ref});
    });
  };
  for (const OpId write : writes_of(body)) {
    if (placements[write].level == Level::Row) finish({write});
    if (placements[write].level == Level::Element && placements[write].pass == 0)
      early.copy({write});
  }
  const auto is_statistic = [&](OpId id) {
    return placements[id].level == Level::Row && placements[id].pass > 0;
  };
  late.copy(late_stores(reader), is_statistic, [&](OpId id) {
    const DType type = body[id].dtype;
    const Spill spill{add_buffer(program, device, type, product(reader.outer())), type,
                      position_in(reader, reader.outer_rank)};
    finish({id});
    rows.store(spill, rows[id]);
    return late.load(spill);
  });

  std::optional<LoopNest> nest = merge(program, host, normalized(early.nest())).nest;
  if (!nest || nest->extents != host.extents || !(nest = with_blocks_placed(*nest))) return {};
  ReducingMatmul whole{std::move(*nest), {normalized(rows.nest())}};
  if (late.nest().body.size() > 0) whole.sequels.push_back(normalized(late.nest()));
  return whole;
}

std::optional<MovedRowScale> with_row_scale_moved(Program& program, const LoopNest& norm,
                                                  const LoopNest& matmul) {
  const std::vector<OpId> late = late_stores(norm);
  if (late.size() != 1 || product(norm.inner()) != matmul.extents.back()) return std::nullopt;
  const Op& store = norm.body[late[0]];
  if (store.stored != DType::BF16 || store.mask != kNoOp ||
      store.index[0] != position_in(norm, norm.rank())) {
    return std::nullopt;
  }
  NestPart moved(norm, shape_of(norm), norm.axes());
  const auto factors = factors_of(norm, place(norm), store.args[0], moved);
  if (!factors) return std::nullopt;
  const Device device = program.type_of(store.ref).device;
  const BufferId unscaled = add_buffer(program, device, store.stored, product(norm.extents));
  const BufferId scales = add_buffer(program, device, DType::F32, product(norm.outer()));
  std::optional<LoopNest> scaled = with_scaled_products(matmul, store.ref, unscaled, scales);
  if (!scaled) return std::nullopt;
  std::vector<OpId> others = writes_of(norm.body);
  std::erase(others, late[0]);
  moved.copy(others);
  moved.store({unscaled, store.stored, store.index[0]}, factors->element);
  moved.store({scales, DType::F32, position_in(norm, norm.outer_rank)}, factors->scale);
  return MovedRowScale{pruned(moved.nest()), std::move(*scaled), store.ref};
}

}  // namespace ferrite
