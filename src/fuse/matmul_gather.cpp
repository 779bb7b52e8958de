#include "fuse/matmul_gather.h"

#include <algorithm>

#include "ir/contraction.h"
#include "sym/bounds.h"
#include "sym/polynomial.h"

namespace ferrite {
namespace {

bool gathers_rows(const LoopNest& map) {
  const std::vector<OpId> writes = writes_of(map.body);
  if (map.rank() != 2 || map.has_inner() || writes.size() != 1) return false;
  const Op& store = map.body[writes[0]];
  const std::vector<Expr> axes = map.axes();
  const std::vector<Placement> placements = place(map);
  bool is_indirect = false;
  for (OpId id = 0; id < map.body.size(); ++id) {
    const Op& op = map.body[id];
    is_indirect |= op.kind == OpKind::Load && op.index[0].mentions().loaded;
    // No clamp could keep an index inside an empty tensor.
    if (op.is_check() && (op.kind != OpKind::CheckIndex || placements[id].axes != 1 ||
                          !is_at_most(1, op.index[0]))) {
      return false;
    }
  }
  return is_indirect && store.kind == OpKind::Store && store.mask == kNoOp &&
         store.index[0] == axes[0] * map.extents[1] + axes[1];
}

std::optional<LoopNest> checks_of(const LoopNest& map, BufferId checked) {
  LoopNest checks{{map.extents[0]}, 1, {}};
  const Expr row = checks.axes()[0];
  Copier copier(map.body, {row, 0});
  OpId all = kNoOp;
  for (OpId id = 0; id < map.body.size(); ++id) {
    if (!map.body[id].is_check()) continue;
    const OpId own = copier.copy(id, checks.body);
    all = all == kNoOp ? own : checks.body.apply(OpKind::Add, all, own);
  }
  if (all == kNoOp) return std::nullopt;
  checks.body.add({.kind = OpKind::Store,
                   .dtype = DType::I64,
                   .args = {all, kNoOp, kNoOp},
                   .index = {row},
                   .ref = checked,
                   .stored = DType::I64});
  return checks;
}

// The map's value at `place`. Nothing is loaded where `mask` is false.
OpId paste_clamped(const LoopNest& map, std::vector<Expr> place, OpId mask, Body& body) {
  Copier copier(map.body, std::move(place));
  const OpId store = writes_of(map.body).front();
  for (OpId id = 0; id < store; ++id) {
    Op op = copier.translate(id);
    if (op.kind == OpKind::CheckIndex) {
      const OpId last =
          body.add({.kind = OpKind::Index, .dtype = DType::I64, .index = {op.index[0] - 1}});
      const OpId positive = body.apply(OpKind::Max, op.args[0], body.integer(DType::I64, 0));
      copier.bind(id, body.apply(OpKind::Min, positive, last));
      continue;
    }
    if (op.kind == OpKind::Load) op.mask = body.both(op.mask, mask);
    copier.bind(id, body.add(std::move(op)));
  }
  return copier[map.body[store].args[0]];
}

}  // namespace

std::optional<GatheringMatmul> with_gathered_rows(const LoopNest& matmul, const LoopNest& map,
                                                  BufferId checked) {
  const std::optional<Contraction> contraction = Contraction::of(matmul);
  if (!contraction || !gathers_rows(map) || map.extents[1] != matmul.extents.back()) return {};
  const BufferId gathered = map.body[writes_of(map.body).front()].ref;
  const Expr term = matmul.axes()[matmul.rank() - 1];
  LoopNest nest{matmul.extents, matmul.outer_rank, {}};
  Copier copier(matmul.body, nest.axes());
  for (OpId id = 0; id < matmul.body.size(); ++id) {
    Op op = copier.translate(id);
    if (op.kind != OpKind::Load || op.ref != gathered) {
      copier.bind(id, nest.body.add(std::move(op)));
      continue;
    }
    const std::optional<Expr> row = exact_quotient(op.index[0] - term, map.extents[1]);
    if (!row || contraction->activations != std::vector{id}) return std::nullopt;
    copier.bind(id, paste_clamped(map, {*row, term}, op.mask, nest.body));
  }
  return GatheringMatmul{pruned(std::move(nest)), checks_of(map, checked)};
}

}  // namespace ferrite
