#pragma once

#include <functional>
#include <unordered_map>

#include "ir/op.h"
#include "sym/substitute.h"

namespace ferrite {

// Straight-line scalar code in SSA form. An operation's inputs precede it.
class Body {
 public:
  // Returns an existing operation if one gives the same value, so equal work is done once.
  OpId add(Op op);

  OpId constant(DType type, double value);
  OpId integer(DType type, int64_t value);
  OpId apply(OpKind kind, OpId a, OpId b = kNoOp, OpId c = kNoOp);
  OpId cast(OpId value, DType type);
  // The conjunction of two masks, either of which may be absent.
  OpId both(OpId a, OpId b);

  const Op& operator[](OpId id) const { return ops_[id]; }
  int size() const { return static_cast<int>(ops_.size()); }
  auto begin() const { return ops_.begin(); }
  auto end() const { return ops_.end(); }
  bool has(OpKind kind) const;
  bool has_atomics() const;

 private:
  OpId simplified(const Op& op);

  std::vector<Op> ops_;
  std::unordered_multimap<uint64_t, OpId> by_hash_;
};

// Copies operations from one body to another while replacing axes (and, optionally, symbols).
class Copier {
 public:
  // Axis i becomes axes[i], and symbol i becomes symbols.at(i) if `symbols` is given.
  Copier(const Body& from, std::vector<Expr> axes,
         const std::unordered_map<int, Expr>* symbols = nullptr);
  Copier(const Copier&) = delete;
  Copier& operator=(const Copier&) = delete;

  // The operation as it reads in the destination. Its inputs must have been bound.
  Op translate(OpId id);
  void bind(OpId id, OpId copy) { copies_[id] = copy; }
  // Makes an index that was loaded from this operation an expression in the new axes.
  void bind_index(OpId id, const Expr& index) { indices_[id] = index; }
  OpId operator[](OpId id) const { return id == kNoOp ? kNoOp : copies_[id]; }

  // Copies the operation and whatever unbound operations it needs.
  OpId copy(OpId id, Body& to);
  void copy_all(Body& to);

 private:
  const Body& from_;
  std::vector<Expr> axes_;
  std::vector<OpId> copies_;
  std::unordered_map<OpId, Expr> indices_;
  Substitution substitution_;
};

// Marks `roots` and all they need. The search does not look past an operation where `stop` holds.
std::vector<bool> needed_by(const Body& body, const std::vector<OpId>& roots,
                            const std::function<bool(OpId)>& stop = nullptr);

std::vector<OpId> writes_of(const Body& body);

void append(std::string& out, const Body& body);

}  // namespace ferrite
