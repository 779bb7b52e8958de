#include "targets/cuda/matmul/eligibility.h"

#include <algorithm>

#include "codegen/access.h"
#include "targets/cuda/matmul/gemm_nest.h"

namespace ferrite::cuda {
namespace {

// Fewer results than this are read back too quickly for fusion to matter.
constexpr int64_t kFewestResults = 1 << 20;
// With nothing to fuse the gain is a few percent, and only where the tiles fill the chip.
constexpr double kFewestPlainResults = 1 << 21;
constexpr double kFewestPlainMultiplications = int64_t{1} << 33;

// The libraries scale a product and add a bias for nothing.
bool has_work_to_fuse(const LoopNest& nest, const GemmNest& gemm) {
  const Body& body = nest.body;
  const std::vector<OpId> writes = writes_of(body);
  if (writes.size() > 1 || gemm.stores.empty() || gemm.gather) return true;
  const Op& dot = body[gemm.dots[0]];
  if (!is_fp8(dot.stored) &&
      body[writes[0]].stored != (is_float(dot.stored) ? dot.stored : dot.dtype))
    return true;
  OpId value = body[writes[0]].args[0];
  const auto peel = [&](OpKind kind, bool may_vary_by_row) {
    if (body[value].kind != kind) return;
    for (const int side : {0, 1}) {
      const Op& other = body[body[value].args[1 - side]];
      if (other.kind != OpKind::Load) continue;
      const Expr& index = other.index[0];
      if (index.uses_axis(kRowAxis) && (!may_vary_by_row || index.uses_axis(kColumnAxis))) continue;
      value = body[value].args[side];
      return;
    }
  };
  peel(OpKind::Add, false);
  for (int scale = 0; scale < 2 && is_fp8(dot.stored); ++scale) peel(OpKind::Mul, true);
  return value != gemm.dots[0];
}

// PyTorch's grouped and int8 matmuls are well short of the chip's peak, and its fp8 ones are not.
bool may_beat_library_alone(const LoopNest& nest, const GemmNest& gemm) {
  const DType type = nest.body[gemm.dots[0]].stored;
  if (gemm.groups || type == DType::I8) return true;
  const Expr multiplications = product(nest.extents);
  return is_half(type) && multiplications.is_constant() &&
         nominal(multiplications) >= kFewestPlainMultiplications &&
         nominal(product(nest.outer())) >= kFewestPlainResults;
}

// These forms are not yet trusted on a GPU: see docs/matmul.md.
bool is_experimental(const Body& body, const GemmNest& gemm) {
  const auto is_not_half = [&](const TiledAccess& access) {
    return !is_half(body[access.id].stored);
  };
  return gemm.gather || gemm.addend || gemm.is_grouped_along(kDepthAxis) ||
         body[gemm.dots[0]].stored == DType::F32 || body.has(OpKind::Random) ||
         std::ranges::any_of(gemm.loads, is_not_half) ||
         std::ranges::any_of(gemm.stores, is_not_half);
}

}  // namespace

Eligibility gemm_eligibility(const LoopNest& nest, const Hardware& hardware, bool is_forced) {
  const int lanes = natural_lanes(nest, hardware.chip);
  const auto gemm = GemmNest::of(nest, {true, true, lanes, alignment_sizes(nest, lanes)});
  if (!gemm ||
      (!is_forced && !has_work_to_fuse(nest, *gemm) && !may_beat_library_alone(nest, *gemm)))
    return Eligibility::never();
  if (!is_forced && is_experimental(nest.body, *gemm)) return Eligibility::never();
  const Expr results = product(nest.outer().subspan(gemm->is_grouped_along(kRowAxis) ? 1 : 0));
  return {.surplus = results * std::ssize(gemm->dots) - (is_forced ? 1 : kFewestResults),
          .needs_guards = true};
}

}  // namespace ferrite::cuda
