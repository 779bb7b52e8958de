#include "targets/triton/dot/products.h"

#include <algorithm>

#include "codegen/nest_part.h"
#include "ir/attention_nest.h"
#include "ir/contraction.h"
#include "sym/substitute.h"

namespace ferrite::triton {
namespace {

// The last of these axes that fills a tile, since memory runs along it, or else the longest.
int axis_to_tile(const LoopNest& nest, uint64_t axes) {
  int best = -1;
  for (int axis = nest.outer_rank; axis-- > 0;) {
    if (((axes >> axis) & 1) == 0) continue;
    const double extent = nominal(nest.extents[axis]);
    if (extent >= kLeastDotSide) return axis;
    if (best < 0 || extent > nominal(nest.extents[best])) best = axis;
  }
  return best;
}

Limit limit_of(const LoopNest& nest, const TileProduct& product) {
  const Body& body = nest.body;
  const std::vector<Placement> placements = place(nest);
  const std::array tiled{product.rows, product.columns, product.terms};
  for (OpId id = 0; id < body.size(); ++id) {
    if (body[id].kind != OpKind::Inside) continue;
    const auto masks = [&](OpId write) { return body[write].mask == id; };
    const auto zeroes = [&](OpId factor) {
      const auto [condition, value, otherwise] = body[factor].args;
      return body[factor].kind == OpKind::Select && condition == id &&
             body[otherwise].kind == OpKind::Constant && body[otherwise].real == 0;
    };
    for (const int axis : tiled) {
      const Expr length = body[id].index[0] + nest.axes()[axis] + 1;
      const AtomNode* const loaded = length.as_atom();
      if (loaded == nullptr || loaded->kind != AtomKind::Loaded) continue;
      const auto varies = [&](int other) {
        return ((placements[loaded->id].axes >> other) & 1) != 0;
      };
      const bool decides = axis == product.terms ? zeroes(product.left) && zeroes(product.right)
                                                 : std::ranges::all_of(writes_of(body), masks);
      if (decides && std::ranges::none_of(tiled, varies)) return {axis, loaded->id, id};
    }
  }
  return {};
}

std::optional<Products> products_of_matmul(const LoopNest& nest) {
  const Body& body = nest.body;
  const std::optional<Contraction> found = Contraction::of(nest);
  if (!found || nest.inner().size() != 1 || body.has(OpKind::SumOverRows) ||
      body.has(OpKind::ReduceColumns) || std::ranges::count(body, OpKind::Reduce, &Op::kind) != 1 ||
      terms_of(body, found->dots[0]).size() != 1) {
    return std::nullopt;
  }
  const std::vector<Placement> placements = place(nest);
  const OpId left = found->activations[0], right = found->weights[0];
  const int rows = axis_to_tile(nest, found->row_axes & placements[left].axes);
  const int columns = axis_to_tile(nest, found->column_axes);
  if (rows < 0 || columns < 0) return std::nullopt;
  const DType type = body[found->dots[0]].stored;
  const TileProduct product{left, right, rows, columns, nest.outer_rank, type};
  return Products{product, found->dots[0], {}, limit_of(nest, product)};
}

bool loads_transpose(const LoopNest& nest, const TileProduct& sum, const TileProduct& inner) {
  const Body& body = nest.body;
  if (!is_plain_factor(body, sum.right, inner.type) || sum.type != inner.type ||
      !is_plain_factor(body, inner.right, inner.type) ||
      nest.extents[sum.columns] != nest.extents[inner.terms]) {
    return false;
  }
  const Op &ours = body[sum.right], &theirs = body[inner.right];
  return ours.ref == theirs.ref &&
         ours.index[0] == substitute_axis(theirs.index[0], inner.terms, nest.axes()[sum.columns]);
}

// See ir/attention_nest.h for the axes.
std::optional<Products> products_of_attention(const LoopNest& nest) {
  const Body& body = nest.body;
  const int width = nest.outer_rank - 1, keys = nest.outer_rank, depth = nest.outer_rank + 1;
  const std::vector<Placement> placements = place(nest);
  const std::vector<OpId> all =
      ops_where(body, [&](OpId id) { return body[id].multiplies_matrices(); });
  uint64_t row_axes = nest.outer_mask() & ~(uint64_t{1} << width);
  for (const OpId id : all) row_axes &= ~placements[body[id].args[1]].axes;
  const int rows = axis_to_tile(nest, row_axes);
  if (rows < 0) return std::nullopt;
  const auto product = [&](OpId id, int columns, int terms) {
    return TileProduct{body[id].args[0], body[id].args[1], rows, columns, terms, body[id].stored};
  };
  std::vector<NamedProduct> inner, sums;
  for (const OpId id : all) {
    if (body[id].kind == OpKind::Contract) inner.emplace_back(id, product(id, keys, depth));
  }
  for (const OpId id : all) {
    if (body[id].kind == OpKind::Contract) continue;
    TileProduct& sum = sums.emplace_back(id, product(id, width, keys)).second;
    for (int i = 0; i < inner.size(); ++i) {
      if (loads_transpose(nest, sum, inner[i].second)) sum.transpose_of = i;
    }
  }
  return Products{sums[0].second, sums[0].first, inner, {}, {sums.begin() + 1, sums.end()}};
}

}  // namespace

std::optional<Products> Products::of(const LoopNest& nest) {
  return is_attention(nest) ? products_of_attention(nest) : products_of_matmul(nest);
}

std::vector<NamedProduct> Products::sums() const {
  std::vector<NamedProduct> all = others;
  all.emplace(all.begin(), result, *this);
  return all;
}

bool is_plain_factor(const Body& body, OpId factor, DType type) {
  const Op& op = body[factor];
  return op.kind == OpKind::Load && op.stored == type && op.mask == kNoOp;
}

}  // namespace ferrite::triton
