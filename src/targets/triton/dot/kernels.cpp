#include "targets/triton/dot/kernels.h"

#include <algorithm>

#include "ir/attention_nest.h"
#include "sym/polynomial.h"
#include "targets/triton/dot/footprint.h"
#include "targets/triton/dot/skeletons.h"

namespace ferrite::triton {
namespace {

// Whether a factor is loaded, but not from neighbouring elements along either axis of its tile.
bool is_scattered(const LoopNest& nest, OpId factor, int down, int across) {
  const Op& op = nest.body[factor];
  const auto runs_along = [&](int axis) {
    return nest.extents[axis] == 1 || stride_of(op.index[0], axis) == std::optional(Expr(1));
  };
  return op.kind == OpKind::Load && !runs_along(down) && !runs_along(across);
}

}  // namespace

bool needs_dot(const LoopNest& nest) {
  return std::ranges::any_of(nest.body, &Op::multiplies_matrices);
}

std::optional<std::string> reason_to_decline_dot(const LoopNest& nest) {
  constexpr int64_t kWidestHead = 256;
  const std::optional<Products> products = Products::of(nest);
  if (!products) return "it has no rows and columns to tile";
  if (nest.body[products->result].dtype != DType::F32) return "tl.dot sums only in fp32";
  if (is_attention(nest) && std::max(nest.extents[products->columns].constant(),
                                     nest.extents.back().constant()) > kWidestHead) {
    return "a tile of its heads would not fit";
  }
  return {};
}

std::optional<std::string> reason_to_avoid_dot(const LoopNest& nest,
                                               const Description& description) {
  const std::optional<Products> products = Products::of(nest);
  if (!products) return {};
  const bool is_npu = description.family == Family::Ascend;
  constexpr int64_t kWidestSharingHead = 128;
  if (!products->others.empty() &&
      (is_npu || nest.extents[products->columns].constant() > kWidestSharingHead)) {
    return "two gradients' sums would leave it only small tiles";
  }
  if (!is_npu) return {};
  std::vector<TileProduct> all{*products};
  for (const auto& [contract, inner] : products->inner) all.push_back(inner);
  for (const TileProduct& product : all) {
    if (is_scattered(nest, product.left, product.rows, product.terms) ||
        is_scattered(nest, product.right, product.terms, product.columns)) {
      return cat(description.chip.name, " loads a factor only along a stride of 1");
    }
  }
  const bool divides = std::ranges::any_of(nest.body, [&](const Op& op) {
    // Attention has no other candidate, and a block mask's divisions go when it is tiled.
    return (is_attention(nest) ? op.writes() : op.accesses_memory()) &&
           !(stride_of(op.index[0], products->rows) && stride_of(op.index[0], products->columns));
  });
  if (!divides) return {};
  return cat(description.chip.name, " takes addresses with a division one at a time");
}

KernelSource emit_dot_kernel(const Phase& phase, const Assumptions& assumptions,
                             const Description& description, const std::string& name) {
  const Products products = Products::of(phase.nest).value();
  std::string comments;
  for (int axis = 0; axis < phase.nest.rank(); ++axis) {
    if (phase.tiling.tile[axis] == 1) continue;
    comments += cat("# i", axis, " numbers tiles of ", phase.tiling.tile[axis], ", and i",
                    phase.nest.rank() + axis, " runs within one\n");
  }
  if (description.family == Family::Ascend) {
    const DotFootprint needs = footprint_of(phase.nest, products, phase.tiling, description);
    comments += cat("# ", description.matrix.cores, " cube cores; L1 holds ", needs.staging,
                    " bytes, L0A or L0B ", needs.operand, " and L0C ", needs.accumulator,
                    "\n# live tiles take ", needs.vector, " of ", needs.most_vector, " bytes\n");
  }
  const Setting setting{assumptions, description, name, comments};
  return (is_attention(phase.nest) ? emit_attention : emit_matmul)(phase, products, setting);
}

}  // namespace ferrite::triton
