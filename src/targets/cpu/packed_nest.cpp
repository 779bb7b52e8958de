#include "targets/cpu/packed_nest.h"

#include <algorithm>
#include <set>

#include "codegen/access.h"
#include "support/error.h"
#include "sym/polynomial.h"

namespace ferrite::cpu {

PackedNest::PackedNest(const LoopNest& nest, Skeleton skeleton, const Chip& chip)
    : nest_(nest), chip_(chip), axis_(pack_axis(nest, skeleton)) {
  FERRITE_ASSERT(axis_ >= 0);
  const std::vector<Placement> placements = place(nest);
  for (const Placement& placement : placements) axes_.push_back(placement.axes);
  find_axes();
  choose_lanes();
  plan_sweeps(placements);
}

// An addition happens at every point even where its operands repeat, and so does all that
// follows from its result.
void PackedNest::find_axes() {
  for (OpId id = 0; id < body().size(); ++id) {
    const Op& op = body()[id];
    if (op.kind == OpKind::Reduce || op.kind == OpKind::ColumnSum) continue;
    for (const OpId input : op.inputs()) axes_[id] |= axes_[input];
    if (op.is_atomic()) {
      axes_[id] |= nest_.outer_mask() | (is_per_element(id) ? nest_.inner_mask() : 0);
    }
  }
}

void PackedNest::choose_lanes() {
  int widest = byte_size(DType::F32);
  const auto holds = [&](DType type) { widest = std::max(widest, byte_size(type)); };
  for (OpId id = 0; id < body().size(); ++id) {
    const Op& op = body()[id];
    if (op.kind == OpKind::Reduce) {
      for (const OpId input : op.inputs()) holds(body()[input].dtype);
    } else if (is_packed(id)) {
      holds(op.kind == OpKind::Scan ? scan_type(id) : op.writes() ? op.stored : op.dtype);
    }
  }
  lanes_ = chip_.vector_bytes / widest;
}

void PackedNest::plan_sweeps(const std::vector<Placement>& placements) {
  const auto add = [&](int sweep, OpId id) {
    if (sweep >= sweeps_.size()) sweeps_.resize(sweep + 1);
    sweeps_[sweep].push_back(id);
  };
  const auto is_loaded = [&](int buffer) {
    return std::any_of(body().begin(), body().end(),
                       [&](const Op& op) { return op.kind == OpKind::Load && op.ref == buffer; });
  };
  std::vector<OpId> overwrites;
  for (OpId id = 0; id < body().size(); ++id) {
    const Op& op = body()[id];
    const int pass = placements[id].pass;
    if (op.kind == OpKind::Reduce) add(pass - 1, id);
    if (!op.writes()) continue;
    if (!is_per_element(id)) {
      row_writes_.push_back(id);
    } else if (is_loaded(op.ref)) {
      overwrites.push_back(id);
      if (pass >= sweeps_.size()) sweeps_.resize(pass + 1);
    } else {
      add(pass, id);
    }
  }
  // Any sweep may load the old values again.
  for (const OpId id : overwrites) sweeps_.back().push_back(id);
}

std::optional<Expr> PackedNest::stride(const Expr& index, int axis) const {
  uint64_t loaded_axes = 0;
  for_each_atom(index, [&](const AtomNode& atom) {
    if (atom.kind == AtomKind::Loaded) loaded_axes |= axes_[atom.id];
  });
  return ((loaded_axes >> axis) & 1) != 0 ? std::nullopt : stride_of(index, axis);
}

bool PackedNest::is_aligned(OpId access, const Assumptions& known) const {
  const Expr start = body()[access].index[0] - nest_.axes()[axis_];
  return known.aligned_pointers && known.divides(lanes_, nest_.extents[axis_]) &&
         known.divides(lanes_, start);
}

std::optional<Expr> PackedNest::table_entry(OpId id) const {
  constexpr int kMostRegisters = 4;
  const Op& op = body()[id];
  if (op.kind != OpKind::Load || op.mask != kNoOp || !is_packed(id) ||
      byte_size(op.dtype) != byte_size(DType::I32)) {
    return std::nullopt;
  }
  const Decomposition parts = decompose(op.index[0]);
  if (parts.summands.size() != 1 || parts.summands[0].coefficient != 1) return std::nullopt;
  const AtomNode* const entry = parts.summands[0].variable.as_atom();
  const bool is_small = entry != nullptr && entry->kind == AtomKind::Loaded &&
                        body()[entry->id].dtype == DType::I32 && entry->b.is_constant() &&
                        entry->b.constant() <= int64_t{kMostRegisters} * lanes_;
  return is_small ? std::optional(parts.summands[0].variable) : std::nullopt;
}

std::optional<int> PackedNest::place_in_quad(OpId load) const {
  constexpr int kQuad = 4;
  const Op& op = body()[load];
  if (lanes_ < kQuad || byte_size(op.stored) != sizeof(float) || op.mask != kNoOp) return {};
  const std::set<int64_t> distances = distances_to_peers(body(), op);
  int before = 0, after = 0;
  while (distances.contains(-before - 1)) ++before;
  while (distances.contains(after + 1)) ++after;
  if (before + after + 1 < kQuad) return {};
  // A run's last quad overlaps the one before it, so that nothing past the run is read.
  return std::max(before % kQuad, kQuad - 1 - after);
}

bool PackedNest::is_transposed(OpId id, int across) const {
  const Op& op = body()[id];
  if (!op.accesses_memory() || op.is_atomic()) return false;
  if (op.mask != kNoOp || op.index[0].mentions().loaded) return false;
  const std::optional<Expr> along = stride(op.index[0], axis_);
  return along && *along != 0 && *along != 1 && stride(op.index[0], across) == 1;
}

std::vector<bool> PackedNest::operands_of(const std::vector<OpId>& effects,
                                          const std::function<bool(OpId)>& known) const {
  std::vector<OpId> roots;
  for (const OpId id : effects) {
    const std::vector<OpId> inputs = body()[sums_columns(id) ? body()[id].args[0] : id].inputs();
    roots.insert(roots.end(), inputs.begin(), inputs.end());
  }
  return needed_by(body(), roots, [&](OpId id) {
    return body()[id].kind == OpKind::Reduce || (known && known(id));
  });
}

bool PackedNest::sums_columns(OpId id) const {
  return body()[id].kind == OpKind::Store && body()[body()[id].args[0]].kind == OpKind::ColumnSum;
}

DType PackedNest::scan_type(OpId id) const {
  const Op& scan = body()[id];
  const bool rounds = scan.reducer() == Reducer::Sum || scan.reducer() == Reducer::Product;
  return rounds && is_float(scan.dtype) ? DType::F64 : scan.dtype;  // as eager does
}

}  // namespace ferrite::cpu
