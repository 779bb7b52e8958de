#include "targets/cuda/matmul/eligibility.h"

#include <algorithm>

#include "codegen/access.h"
#include "targets/cuda/matmul/gemm_nest.h"
#include "targets/cuda/matmul/mma_loop.h"

namespace ferrite::cuda {
namespace {

// Below either of these the gain is a few microseconds, which does not repay a build, unless the
// matmul is as long as the third says.
constexpr int64_t kFewestResults = 1 << 22, kFewestRows = 2048;
constexpr int64_t kManyMultiplications = int64_t{1} << 36;
// With nothing to fuse, a kernel gains only where its epilogue is a good part of its time.
constexpr int64_t kLongestPlainDepth = 1280;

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
  return is_half(type) && product(nest.extents).is_constant() &&
         nest.extents[kDepthAxis].constant() <= kLongestPlainDepth;
}

// How far the matmuls are above the least size that is worth a kernel.
Expr surplus_of(std::span<const GemmPart> parts) {
  const auto& [nest, gemm] = parts[0];
  Expr columns = 0;
  for (const GemmPart& part : parts)
    columns = columns + part.nest.extents[kColumnAxis] * std::ssize(part.gemm.dots);
  const Expr batches = gemm.is_grouped_along(kRowAxis) ? 1 : nest.extents[kBatchAxis];
  const Expr rows = batches * nest.extents[kRowAxis];
  const Expr surplus = min(rows - kFewestRows, rows * columns - kFewestResults);
  if (gemm.groups) return surplus;
  return max(surplus, rows * columns * nest.extents[kDepthAxis] - kManyMultiplications);
}

}  // namespace

Eligibility gemm_eligibility(const LoopNest& nest, const Hardware& hardware, bool is_forced) {
  const int lanes = natural_lanes(nest, hardware.chip);
  const std::vector<GemmPart> parts =
      gemm_parts(nest, {true, true, lanes, alignment_sizes(nest, lanes)});
  if (parts.empty() || (!hardware.has_wgmma && !suits_mma_loop(parts))) return Eligibility::never();
  if (is_forced) return {.surplus = product(nest.outer()) - 1, .needs_guards = true};
  const GemmNest& gemm = parts[0].gemm;
  const bool may_gain = parts.size() > 1 || has_work_to_fuse(parts[0].nest, gemm) ||
                        (hardware.has_wgmma && may_beat_library_alone(parts[0].nest, gemm));
  return {.surplus = may_gain ? surplus_of(parts) : -1, .needs_guards = true};
}

}  // namespace ferrite::cuda
