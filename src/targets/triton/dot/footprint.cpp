#include "targets/triton/dot/footprint.h"

#include <algorithm>

#include "ir/footprint.h"
#include "targets/triton/live_bytes.h"

namespace ferrite::triton {
namespace {

constexpr int kAccumulatorBytes = byte_size(DType::F32);
// Ascend's compiler has planned up to a quarter more than is reckoned here.
constexpr int kReckonedPercent = 78;

// What the vector cores hold while they compute `roots` on a tile of these two axes. A product
// reaches them through memory, and so does a factor leave them.
int64_t vector_bytes(const LoopNest& nest, const Products& products, std::vector<OpId> roots,
                     const std::vector<int>& axes, const Tiling& tiling,
                     const Description& description) {
  LoopNest map{nest.extents, nest.rank(), {}};
  for (const int axis : axes)
    map.extents[axis] = max(map.extents[axis], 2);  // it has a tile all the same
  const std::vector<Expr> all = map.axes();
  const Expr offset = all[axes[0]] * tiling.tile[axes[1]] + all[axes[1]];
  int buffer = buffer_count(nest);
  Copier copier(nest.body, all);
  for (OpId id = 0; id < nest.body.size(); ++id) {
    const OpKind kind = nest.body[id].kind;
    if (id == products.result || kind == OpKind::Contract)
      copier.bind(id, map.body.add({.kind = OpKind::Load, .index = {offset}, .ref = buffer++}));
    if (kind == OpKind::Part)
      copier.bind(id,
                  map.body.add({.kind = OpKind::Load, .index = {all[axes[0]]}, .ref = buffer++}));
    if (id == products.limit.mask) copier.bind(id, map.body.integer(DType::Bool, 1));
  }
  for (const OpId root : roots) {
    const OpId value = copier.copy(root, map.body);
    if (nest.body[root].writes()) continue;
    map.body.add({.kind = OpKind::Store,
                  .args = {value, kNoOp, kNoOp},
                  .index = {offset},
                  .ref = buffer++,
                  .stored = products.type});
  }
  const LoopNest needed = pruned(std::move(map));
  const Mapping mapping(tiling.tile, axes);
  const Outline outline(needed, mapping, description);
  int64_t bytes = live_bytes(outline);
  // Positions are spread over the tile as int64 before they are compared, and those are not reused.
  for (OpId id = 0; id < needed.body.size(); ++id) {
    const Op& op = needed.body[id];
    if (op.is_arithmetic() && needed.body[op.args[0]].dtype == DType::I64 &&
        (mapping.tiled & ~outline.varying[id]) == 0)
      bytes += int64_t{tiling.tile[axes[0]]} * tiling.tile[axes[1]] * byte_size(DType::I64);
  }
  return bytes;
}

}  // namespace

DotFootprint footprint_of(const LoopNest& nest, const Products& products, const Tiling& tiling,
                          const Description& description) {
  const bool is_npu = description.family == Family::Ascend;
  DotFootprint needs{.most_vector = 2 * description.tile_budget(nest) * kReckonedPercent / 100};
  const auto area = [&](int a, int b) { return int64_t{tiling.tile[a]} * tiling.tile[b]; };
  const auto compute = [&](std::vector<OpId> roots, const std::vector<int>& axes) {
    if (is_npu)
      needs.vector += vector_bytes(nest, products, std::move(roots), axes, tiling, description);
  };
  const auto add_factor = [&](OpId id, const TileProduct& product, int other, int copies) {
    const int64_t bytes = area(other, product.terms) * byte_size(product.type);
    needs.staging += copies * bytes;
    needs.operand = std::max(needs.operand, bytes);
    if (products.limit.axis < 0 && !is_plain_factor(nest.body, id, product.type))
      compute({id}, {other, product.terms});
  };
  const int stages = is_npu ? 2 : tiling.unroll;  // an NPU's compiler double-buffers by itself
  const auto add_product = [&](const TileProduct& product, int left_copies) {
    add_factor(product.left, product, product.rows, left_copies);
    add_factor(product.right, product, product.columns,
               reuses_tile(product, description) ? 0 : stages);
    needs.accumulator += area(product.rows, product.columns) * kAccumulatorBytes;
  };
  for (const auto& [sum, product] : products.sums())
    add_product(product, products.inner.empty() || is_npu ? stages : 0);
  for (const auto& [contract, product] : products.inner) add_product(product, is_npu ? stages : 1);
  const int64_t for_factors = needs.vector;
  const std::vector<OpId> writes = writes_of(nest.body);
  compute(writes, {products.rows, products.columns});
  // Two vector cores take half of an epilogue's rows each, but not of a bare product's.
  const bool is_bare = writes.size() == 1 && nest.body[writes[0]].args[0] == products.result;
  if (products.inner.empty() && !is_bare) needs.vector -= (needs.vector - for_factors) / 2;
  return needs;
}

}  // namespace ferrite::triton
