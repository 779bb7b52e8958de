#include "codegen/row_block_sums.h"

#include <algorithm>

namespace ferrite {

RowsAndColumns sum_by_row_blocks(const LoopNest& nest, int rows, Workspaces& workspaces) {
  const Body& body = nest.body;
  const auto is_sum = [&](OpId id) { return body[id].kind == OpKind::SumOverRows; };
  const std::vector<OpId> sums = ops_where(body, is_sum);
  std::vector<OpId> before, after;
  for (const OpId write : writes_of(body)) {
    const std::vector<bool> needed = needed_by(body, {write});
    (std::ranges::any_of(sums, [&](OpId id) { return needed[id]; }) ? after : before)
        .push_back(write);
  }
  for (const OpId sum : sums) before.push_back(body[sum].args[0]);
  NestPart matmul(nest, shape_of(nest), nest.axes());
  matmul.copy(before);

  const std::vector<Expr> axes = nest.axes();
  const Expr &batches = nest.extents[0], &columns = nest.extents[2];
  const Expr blocks = ceil_div(nest.extents[1], rows);
  const LoopNest shape{{columns, batches, blocks}, 1, {}};
  const std::vector<Expr> own = shape.axes();
  NestPart rest(nest, shape, {own[1], own[2], own[0], 0, 0});
  rest.copy(after, is_sum, [&](OpId id) {
    // The block stands in for the row, so that the rest reads this spill as it is.
    Spill spill = workspaces.add(DType::F32, std::array{axes[0], Expr::axis(1, blocks), axes[2]});
    const OpId partial = rest.load(spill);
    spill.offset = substitute_axis(spill.offset, 1, floor_div(axes[1], rows));
    matmul.store(spill, matmul.body().add({.kind = OpKind::SumOverRows,
                                           .args = {matmul[body[id].args[0]], kNoOp, kNoOp},
                                           .integer = rows}));
    return rest.body().add({.kind = OpKind::Reduce,
                            .args = {partial, kNoOp, kNoOp},
                            .ref = static_cast<int>(Reducer::Sum)});
  });
  return {matmul.nest(), rest.nest()};
}

}  // namespace ferrite
