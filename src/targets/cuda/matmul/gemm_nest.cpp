#include "targets/cuda/matmul/gemm_nest.h"

#include <algorithm>

#include "ir/contraction.h"
#include "sym/interval.h"
#include "sym/polynomial.h"

namespace ferrite::cuda {
namespace {

constexpr int kLineAlignment = 16;  // bytes
constexpr size_t kMostProducts = 2;
constexpr size_t kMostStagedBytes = 16;  // of all the staged accesses at one point
// A shorter side would leave most of a tile empty. The kernel for few rows takes those.
constexpr int64_t kShortestSide = 65;

bool is_positive(const Expr& size) { return interval_of(size).low > 0; }

std::optional<TiledAccess> operand_of(const LoopNest& nest, OpId id, GemmAxis side, DType type,
                                      const Assumptions& assumptions) {
  if (nest.body[id].kind != OpKind::Load || nest.body[id].stored != type) return std::nullopt;
  const auto k_major = TiledAccess::of(nest, id, kDepthAxis, side, assumptions);
  return k_major ? k_major : TiledAccess::of(nest, id, side, kDepthAxis, assumptions);
}

bool has_gemm_axes(const LoopNest& nest, const Assumptions& assumptions) {
  const auto is_long = [&](GemmAxis axis) {
    return interval_of(nest.extents[axis]).high >= kShortestSide;
  };
  return nest.rank() == kDepthAxis + 1 && nest.outer_rank == kDepthAxis && is_long(kRowAxis) &&
         is_long(kColumnAxis) && is_positive(nest.extents[kDepthAxis]) &&
         assumptions.divides(2, nest.extents[kColumnAxis]);
}

// Whether all but the Dots' own terms is done once for each result. A failed check would call a
// function, which the tensor cores' pipeline does not allow.
bool has_plain_epilogue(const LoopNest& nest, const std::vector<OpId>& dots) {
  const std::vector<Placement> placements = place(nest);
  const auto is_dot = [&](OpId id) { return std::ranges::count(dots, id) > 0; };
  const std::vector<bool> needed = needed_by(nest.body, writes_of(nest.body), is_dot);
  for (OpId id = 0; id < nest.body.size(); ++id) {
    const Op& op = nest.body[id];
    if (needed[id] && !is_dot(id) &&
        (placements[id].level != Level::Row || op.kind == OpKind::Reduce || op.is_check())) {
      return false;
    }
  }
  return true;
}

// Stores come first, since a direct one fills only part of a sector.
void add_staged_accesses(const LoopNest& nest, const Assumptions& assumptions, GemmNest& gemm) {
  size_t bytes = 0;
  for (const OpKind kind : {OpKind::Store, OpKind::Load}) {
    for (OpId id = 0; id < nest.body.size(); ++id) {
      const Op& op = nest.body[id];
      const int size = byte_size(op.stored);
      if (op.kind != kind || size > byte_size(DType::F32) || bytes + size > kMostStagedBytes ||
          !assumptions.divides(kLineAlignment / size, nest.extents[kColumnAxis])) {
        continue;
      }
      if (const auto access = TiledAccess::of(nest, id, kColumnAxis, kRowAxis, assumptions)) {
        (op.writes() ? gemm.stores : gemm.loads).push_back(*access);
        bytes += size;
      }
    }
  }
}

}  // namespace

std::optional<TiledAccess> TiledAccess::of(const LoopNest& nest, OpId id, GemmAxis along,
                                           GemmAxis across, const Assumptions& assumptions) {
  const Op& op = nest.body[id];
  const Expr& index = op.index[0];
  const std::optional<Expr> line = stride_of(index, across), batch = stride_of(index, kBatchAxis);
  if (op.mask != kNoOp || !line || !batch) return std::nullopt;
  const std::vector<Expr> axes = nest.axes();
  const Expr offset = index - axes[along] - *line * axes[across] - *batch * axes[kBatchAxis];
  const auto is_aligned = [&](const Expr& size) {
    return assumptions.divides(kLineAlignment / byte_size(op.stored), size);
  };
  if (!offset.is_size() || !is_positive(*line) || (*batch != 0 && !is_positive(*batch)) ||
      !is_aligned(offset) || !is_aligned(*line) || !is_aligned(*batch)) {
    return std::nullopt;
  }
  return TiledAccess{id, along, across, offset, *line, *batch};
}

std::optional<GemmNest> GemmNest::of(const LoopNest& nest, const Assumptions& assumptions) {
  if (!assumptions.aligned_pointers || !assumptions.narrow_indices ||
      !has_gemm_axes(nest, assumptions)) {
    return std::nullopt;
  }
  const std::optional<Contraction> contraction = Contraction::of(nest);
  if (!contraction || contraction->activations.size() != 1 ||
      contraction->dots.size() > kMostProducts || !has_plain_epilogue(nest, contraction->dots)) {
    return std::nullopt;
  }
  const Body& body = nest.body;
  GemmNest gemm;
  gemm.dots = contraction->dots;
  gemm.type = body[gemm.dots[0]].stored;
  const auto a = operand_of(nest, contraction->activations[0], kRowAxis, gemm.type, assumptions);
  if (!is_half(gemm.type) || !a) return std::nullopt;
  gemm.a = *a;
  for (const OpId dot : gemm.dots) {
    const std::vector<OpId> terms = terms_of(body, dot);
    const auto b = operand_of(nest, body[terms[0]].args[1], kColumnAxis, gemm.type, assumptions);
    if (terms.size() != 1 || !b || (!gemm.b.empty() && b->along != gemm.b[0].along))
      return std::nullopt;
    gemm.b.push_back(*b);
  }
  add_staged_accesses(nest, assumptions, gemm);
  return gemm;
}

}  // namespace ferrite::cuda
