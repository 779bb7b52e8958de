#include "targets/cpu/scope.h"

#include "support/error.h"

namespace ferrite::cpu {

Scope::Scope(const PackedNest& packed, const Assumptions& assumptions)
    : packed_(packed),
      assumptions_(assumptions),
      printer_(assumptions.narrow_indices),
      names_(packed.body().size()) {
  for (OpId id = 0; id < packed.body().size(); ++id) {
    if (packed[id].kind != OpKind::Constant) continue;
    const std::string text = literal(packed[id]);
    bind(id, text.starts_with('-') ? cat("(", text, ")") : text);
  }
}

void Scope::close() {
  out_.close();
  for (; bound_.size() > block_starts_.back(); bound_.pop_back()) names_[bound_.back()].clear();
  block_starts_.pop_back();
}

void Scope::bind(OpId id, std::string text) {
  FERRITE_ASSERT(!knows(id), "%", id, " is computed twice");
  names_[id] = std::move(text);
  bound_.push_back(id);
}

const std::string& Scope::value(OpId id) const {
  FERRITE_ASSERT(knows(id), "%", id, " is not in scope");
  return names_[id];
}

std::string Scope::pack(OpId id) const {
  return packed_.is_packed(id) ? value(id) : cat("splat(", value(id), ")");
}

std::string Scope::in_lane(OpId id) const {
  return packed_.is_packed(id) ? cat(value(id), "[lane]") : value(id);
}

std::string Scope::type_of(OpId id) const {
  const std::string_view type = name_of(packed_[id].dtype);
  return packed_.is_packed(id) ? cat("Pack<", type, ">") : cat(type);
}

std::string Scope::index(const Expr& index) {
  return printer_.print(index, [&](const AtomNode& leaf) {
    return leaf.kind == AtomKind::Axis ? cat("i", leaf.id) : cat("idx(", value(leaf.id), ")");
  });
}

std::string Scope::index_in_lane(const Expr& index) {
  return printer_.print(index, [&](const AtomNode& leaf) {
    if (leaf.kind != AtomKind::Axis) return cat("idx(", in_lane(leaf.id), ")");
    return leaf.id == packed_.axis() ? cat("(i", leaf.id, " + lane)") : cat("i", leaf.id);
  });
}

std::string Scope::index_by_lane(const Expr& index) {
  return cat("[&](idx lane) { return ", index_in_lane(index), "; }");
}

}  // namespace ferrite::cpu
