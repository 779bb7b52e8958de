#include "codegen/scan_chunks.h"

#include <algorithm>

#include "codegen/access.h"
#include "ir/axes.h"
#include "ir/unroll.h"

namespace ferrite {
namespace {

std::vector<OpId> scans_of(const Body& body) {
  return ops_where(body, [&](OpId id) { return body[id].kind == OpKind::Scan; });
}

// The nest's outer axes, and then these.
LoopNest shape_with(const LoopNest& nest, const std::vector<Expr>& further) {
  LoopNest shape{{nest.outer().begin(), nest.outer().end()}, 0, {}};
  shape.extents.insert(shape.extents.end(), further.begin(), further.end());
  shape.outer_rank = shape.rank() - 1;
  return shape;
}

// The nest's axes in terms of those of a shape whose last two are a chunk and a place in it.
std::vector<Expr> axes_by_chunk(const LoopNest& shape) {
  std::vector<Expr> axes = make_axes(shape.extents);
  Expr& position = axes[shape.outer_rank - 1];
  position = position * shape.extents.back() + axes.back();
  axes.back() = 0;
  return axes;
}

OpId access(Body& body, const Spill& spill, const Expr& offset, OpId stored, OpId mask = kNoOp) {
  return body.add({.kind = stored == kNoOp ? OpKind::Load : OpKind::Store,
                   .dtype = spill.dtype,
                   .args = {stored, kNoOp, kNoOp},
                   .mask = mask,
                   .index = {offset},
                   .ref = spill.buffer,
                   .stored = spill.dtype});
}

OpId inside(Body& body, const Expr& index) {
  return body.add({.kind = OpKind::Inside, .dtype = DType::Bool, .index = {index}});
}

// Each row's chunks, with the carry of those before merged into the scan.
LoopNest scan_with_carries(const LoopNest& nest, LoopNest shape, const Spill& carries) {
  const int chunk_axis = nest.outer_rank;
  const std::vector<Expr> axes = axes_by_chunk(shape);
  Body& body = shape.body;
  const OpId within = inside(body, nest.extents.back() - 1 - axes[chunk_axis]);
  const Expr earlier = shape.axes()[chunk_axis] - 1;
  const OpId follows = inside(body, earlier);
  const Expr offset = substitute_axis(carries.offset, chunk_axis, 0) + earlier;

  Copier copier(nest.body, axes);
  for (OpId id = 0; id < nest.body.size(); ++id) {
    Op op = copier.translate(id);
    if (op.accesses_memory() || op.is_check()) op.mask = body.both(op.mask, within);
    if (op.kind != OpKind::Scan) {
      copier.bind(id, body.add(std::move(op)));
      continue;
    }
    const OpId carry = access(body, carries, offset, kNoOp, follows);
    if (op.reducer() == Reducer::Affine) {  // the carry enters with the chunk's first term
      const OpId enters = body.both(follows, inside(body, -shape.axes()[chunk_axis + 1]));
      const OpId term = body.apply(OpKind::Fma, op.args[1], carry, op.args[0]);
      op.args[0] = body.apply(OpKind::Select, enters, term, op.args[0]);
      copier.bind(id, body.add(std::move(op)));
      continue;
    }
    const OpId prefix = body.add(op);
    const OpId merged = merged_states(body, op.reducer(), carry, prefix);
    copier.bind(id, body.apply(OpKind::Select, follows, merged, prefix));
  }
  return pruned(shape);
}

// Each component of the state of a whole row. `scan` has the arguments of `totals`.
std::vector<OpId> add_total(LoopNest& totals, Op scan) {
  Body& body = totals.body;
  const auto reduce = [&](Reducer reducer, OpId element) {
    return body.add({.kind = OpKind::Reduce,
                     .dtype = scan.dtype,
                     .args = {element, kNoOp, kNoOp},
                     .ref = static_cast<int>(reducer)});
  };
  if (scan.reducer() != Reducer::Affine) return {reduce(scan.reducer(), scan.args[0])};
  // A Reduce would compose the functions in any order, so this picks out the last prefix.
  const OpId is_last = inside(body, totals.axes()[totals.outer_rank] + 1 - totals.extents.back());
  const OpId prefix = body.add(scan);
  const OpId last = body.apply(OpKind::Select, is_last, prefix, body.constant(scan.dtype, 0));
  return {reduce(Reducer::Sum, last), reduce(Reducer::Product, scan.args[1])};
}

}  // namespace

bool lies_across_rows(const LoopNest& nest) {
  const std::vector<Placement> placements = place(nest);
  double lead = 0;
  for (OpId id = 0; id < nest.body.size(); ++id) {
    const Op& op = nest.body[id];
    if (!op.accesses_memory() || placements[id].level != Level::Element) continue;
    const double bytes = nominal_bytes(nest, op, placements[id]);
    if (walk_of(op, nest.rank() - 1, placements) == Walk::Contiguous) {
      lead -= bytes;
    } else if (walk_of(op, nest.outer_rank - 1, placements) == Walk::Contiguous) {
      lead += bytes;
    }
  }
  return lead > 0;
}

bool can_chunk(const LoopNest& nest) {
  const Body& body = nest.body;
  const std::vector<OpId> scans = scans_of(body);
  if (nest.inner().size() != 1 || scans.size() != 1 || body.has(OpKind::Reduce) ||
      body.has(OpKind::ColumnSum) || body.has_atomics()) {
    return false;
  }
  const std::vector<Placement> placements = place(nest);
  const std::vector<OpId> writes = writes_of(body);
  return body[scans[0]].dtype != DType::Bool && !body[scans[0]].sorts() &&
         std::all_of(writes.begin(), writes.end(),
                     [&](OpId id) { return placements[id].level == Level::Element; });
}

ChunkedScan chunk_scan(const LoopNest& nest, int64_t length, Workspaces& workspaces) {
  const Op& scan = nest.body[scans_of(nest.body)[0]];
  const Expr chunks = ceil_div(nest.extents.back(), length);
  const Expr whole_chunks = max(chunks - 1, 0);

  LoopNest carries = shape_with(nest, {whole_chunks});
  LoopNest totals = shape_with(nest, {whole_chunks, length});
  const int parts = state_size(scan.reducer());
  Op merge = scan;
  Copier elements(nest.body, axes_by_chunk(totals));
  for (int i = 0; i < parts; ++i) merge.args[i] = elements.copy(scan.args[i], totals.body);
  const std::vector<OpId> total = add_total(totals, merge);
  for (int i = 0; i < parts; ++i) {
    const Spill before = workspaces.add(scan.dtype, make_axes(carries.extents));
    access(totals.body, before, before.offset, total[i]);
    merge.args[i] = access(carries.body, before, before.offset, kNoOp);
  }
  const Spill after = workspaces.add(scan.dtype, make_axes(carries.extents));
  access(carries.body, after, after.offset, carries.body.add(merge));

  return {std::move(totals), std::move(carries),
          scan_with_carries(nest, shape_with(nest, {chunks, length}), after)};
}

}  // namespace ferrite
