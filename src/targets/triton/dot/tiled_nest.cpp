#include "targets/triton/dot/tiled_nest.h"

#include "codegen/score_masks.h"

namespace ferrite::triton {

TiledNest::TiledNest(const LoopNest& whole, const Products& products, std::vector<int> tile)
    : whole(whole), tile(whole.rank(), 1), products(products) {
  for (int axis = 0; axis < whole.rank(); ++axis)
    nest.extents.push_back(ceil_div(whole.extents[axis], tile[axis]));
  nest.extents.insert(nest.extents.end(), tile.begin(), tile.end());
  this->tile.insert(this->tile.end(), tile.begin(), tile.end());
  std::vector<Expr> positions(whole.rank());
  for (int axis = 0; axis < whole.rank(); ++axis) positions[axis] = position(axis);
  Copier copier(whole.body, std::move(positions));
  const Limit& found = products.limit;
  const std::vector<bool> is_score = following_products(whole.body);
  const std::vector<Placement> placements = place(whole);
  for (OpId id = 0; id < whole.body.size(); ++id) {
    Op op = copier.translate(id);
    // Weights are rounded to a half type, which hides the error of the faster forms.
    op.relaxed |= op.is_arithmetic() && is_score[id] && placements[id].pass == 0 &&
                  !products.inner.empty() && is_half(products.type);
    if (op.writes()) op.index[0] = op.index[0] + steps_past_unit_axes();
    copier.bind(
        id, id == found.mask ? nest.body.integer(DType::Bool, 1) : nest.body.add(std::move(op)));
  }
  const auto translate = [&](OpId& id, TileProduct& product) {
    for (OpId* const part : {&id, &product.left, &product.right}) *part = copier[*part];
  };
  translate(this->products.result, this->products);
  for (auto& [id, product] : this->products.inner) translate(id, product);
  for (auto& [id, product] : this->products.others) translate(id, product);
  this->products.limit.length = copier[found.length];
}

// Ascend's compiler takes no store with a stride of zero, which a tile of a single row would have.
// These steps are all masked.
Expr TiledNest::steps_past_unit_axes() const {
  const auto step = [&](int axis) { return whole.extents[axis] == 1 ? position(axis) : 0; };
  return step(products.rows) * tile[offset_of(products.columns)] + step(products.columns);
}

Expr TiledNest::position(int axis) const {
  const int side = tile[offset_of(axis)];
  return Expr::axis(axis, tiles(axis)) * side + Expr::axis(offset_of(axis), side);
}

std::vector<uint64_t> TiledNest::varying() const {
  const auto both_parts = [&](int axis) {
    return uint64_t{1} << axis | uint64_t{1} << offset_of(axis);
  };
  std::vector<NamedProduct> all = products.sums();
  all.insert(all.end(), products.inner.begin(), products.inner.end());
  std::vector<uint64_t> axes(nest.body.size());
  for (OpId id = 0; id < nest.body.size(); ++id) {
    const Op& op = nest.body[id];
    for (const Expr& index : op.index) axes[id] |= index.mentions().axes;
    for (const OpId input : op.inputs()) axes[id] |= axes[input];
    if (op.kind == OpKind::Part) axes[id] &= ~both_parts(products.columns);
    const auto multiply = [&](const TileProduct& product) {
      axes[id] |= both_parts(product.rows) | both_parts(product.columns);
      axes[id] &= ~both_parts(product.terms);
    };
    for (const auto& [result, product] : all) {
      if (id == result) multiply(product);
    }
  }
  return axes;
}

}  // namespace ferrite::triton
