#include "codegen/split_k.h"

namespace ferrite {

SlicedPass split_k(const LoopNest& nest, int slices, Workspaces& workspaces) {
  const Body& body = nest.body;
  const Expr &rows = nest.extents[1], &columns = nest.extents[2];
  const Expr length = floor_div(nest.extents[3], slices);
  const LoopNest batch{{slices, rows, columns, length}, 3, {}}, map{{rows, columns}, 2, {}};
  const std::vector<Expr> at = batch.axes(), axes = nest.axes();
  NestPart partial(nest, batch, {0, at[1], at[2], at[0] * length + at[3], 0});
  NestPart merge(nest, map, {0, map.axes()[0], map.axes()[1], 0, 0});
  const auto is_dot = [&](OpId id) { return body[id].multiplies_matrices(); };
  merge.copy(writes_of(body), is_dot, [&](OpId dot) {
    // The nest's own batch axis has one point, so the slices' offsets are added apart.
    const Spill first = workspaces.add(body[dot].dtype, std::array{at[0], axes[1], axes[2]});
    const auto in_slice = [&](int slice) {
      return Spill{first.buffer, first.dtype, substitute_axis(first.offset, 0, slice)};
    };
    partial.copy({dot});
    partial.body().add({.kind = OpKind::Store,
                        .dtype = first.dtype,
                        .args = {partial[dot], kNoOp, kNoOp},
                        .index = {first.offset},
                        .ref = first.buffer,
                        .stored = first.dtype});
    OpId sum = merge.load(in_slice(0));
    for (int slice = 1; slice < slices; ++slice)
      sum = merge.body().apply(OpKind::Add, sum, merge.load(in_slice(slice)));
    return sum;
  });
  return {partial.nest(), merge.nest()};
}

}  // namespace ferrite
