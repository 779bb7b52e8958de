#include "codegen/nest_part.h"

#include <algorithm>

namespace ferrite {

Spill Workspaces::add(DType dtype, std::span<const Expr> axes) {
  std::vector<Expr> extents;
  extents.reserve(axes.size());
  // An axis of extent 1 is the constant 0.
  for (const Expr& axis : axes) extents.push_back(axis.is_constant() ? 1 : axis.as_atom()->b);
  list_.push_back({dtype, product(extents)});
  return {next_buffer() - 1, dtype, linearize(axes, extents)};
}

NestPart::NestPart(const LoopNest& from, LoopNest shape, std::vector<Expr> axes)
    : from_(from.body),
      nest_(std::move(shape)),
      copier_(from.body, axes),
      offsets_([axes = std::move(axes)](const AtomNode& leaf) -> std::optional<Expr> {
        if (leaf.kind == AtomKind::Axis) return axes.at(leaf.id);
        return std::nullopt;
      }) {}

void NestPart::copy(const std::vector<OpId>& roots, const std::function<bool(OpId)>& cut,
                    const std::function<OpId(OpId)>& stand_in) {
  const auto is_cut = [&](OpId id) { return cut && cut(id); };
  const auto is_copied = [&](OpId id) { return copier_[id] != kNoOp; };
  const std::vector<bool> needed =
      needed_by(from_, roots, [&](OpId id) { return is_copied(id) || is_cut(id); });
  for (OpId id = 0; id < from_.size(); ++id) {
    if (!needed[id] || is_copied(id)) continue;
    copier_.bind(id, is_cut(id) ? stand_in(id) : nest_.body.add(copier_.translate(id)));
  }
}

OpId NestPart::load(const Spill& spill) {
  return nest_.body.add({.kind = OpKind::Load,
                         .dtype = computed(spill.dtype),
                         .index = {offsets_(spill.offset)},
                         .ref = spill.buffer,
                         .stored = spill.dtype});
}

void NestPart::store(const Spill& spill, OpId value) {
  nest_.body.add({.kind = OpKind::Store,
                  .dtype = computed(spill.dtype),
                  .args = {value, kNoOp, kNoOp},
                  .index = {offsets_(spill.offset)},
                  .ref = spill.buffer,
                  .stored = spill.dtype});
}

LoopNest shape_of(const LoopNest& nest) {
  return {nest.extents, nest.outer_rank, {}, nest.slicing, nest.slices};
}

std::vector<Expr> axes_in(const LoopNest& nest, uint64_t mask) {
  std::vector<Expr> axes;
  for (int axis = 0; axis < nest.rank(); ++axis) {
    if (((mask >> axis) & 1) != 0) axes.push_back(Expr::axis(axis, nest.extents[axis]));
  }
  return axes;
}

std::vector<OpId> ops_where(const Body& body, const std::function<bool(OpId)>& test) {
  std::vector<OpId> ids;
  for (OpId id = 0; id < body.size(); ++id) {
    if (test(id)) ids.push_back(id);
  }
  return ids;
}

bool is_overwritten(const Body& body, OpId id, const std::vector<OpId>& writes) {
  return body[id].kind == OpKind::Load &&
         std::any_of(writes.begin(), writes.end(),
                     [&](OpId write) { return body[write].ref == body[id].ref; });
}

std::vector<bool> with_row_dependents(const Body& body, const std::vector<Placement>& placements,
                                      const std::vector<OpId>& seeds) {
  std::vector<bool> marked(body.size());
  for (const OpId seed : seeds) marked[seed] = true;
  for (OpId id = 0; id < body.size(); ++id) {
    if (placements[id].level != Level::Row) continue;
    for (const OpId input : body[id].inputs()) marked[id] = marked[id] || marked[input];
  }
  return marked;
}

}  // namespace ferrite
