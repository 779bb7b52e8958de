#pragma once

#include <map>

#include "codegen/split.h"
#include "ir/nest.h"

// The tools for cutting one nest into several that talk through workspaces.
namespace ferrite {

// Where a value waits between phases. The offset is in the axes of the nest being cut.
struct Spill {
  int buffer = 0;
  DType dtype = DType::F32;
  Expr offset;
};

class Workspaces {
 public:
  explicit Workspaces(int first_buffer) : first_buffer_(first_buffer) {}

  // Room for a value at each point of `axes`, laid out in that order.
  Spill add(DType dtype, std::span<const Expr> axes);
  int next_buffer() const { return first_buffer_ + static_cast<int>(list_.size()); }
  const std::vector<Workspace>& list() const { return list_; }

 private:
  int first_buffer_;
  std::vector<Workspace> list_;
};

// A nest under construction from part of another.
class NestPart {
 public:
  // Axis i of `from`, the slice axis included, becomes axes[i]. `shape` has an empty body.
  NestPart(const LoopNest& from, LoopNest shape, std::vector<Expr> axes);

  // Copies `roots` and all they need, in their order. An operation where `cut` holds is not looked
  // into: `stand_in` gives its value.
  void copy(const std::vector<OpId>& roots, const std::function<bool(OpId)>& cut = nullptr,
            const std::function<OpId(OpId)>& stand_in = nullptr);
  OpId operator[](OpId original) const { return copier_[original]; }

  OpId load(const Spill& spill);
  void store(const Spill& spill, OpId value);
  Body& body() { return nest_.body; }
  const LoopNest& nest() const { return nest_; }

 private:
  const Body& from_;
  LoopNest nest_;
  Copier copier_;
  Substitution offsets_;
};

// The nest's extents and slicing, with an empty body.
LoopNest shape_of(const LoopNest& nest);

// The axes of `nest` whose bits are set in `mask`.
std::vector<Expr> axes_in(const LoopNest& nest, uint64_t mask);

// The operations, in order, for which `test` holds.
std::vector<OpId> ops_where(const Body& body, const std::function<bool(OpId)>& test);

// Whether the operation loads from a buffer that one of `writes` changes.
bool is_overwritten(const Body& body, OpId id, const std::vector<OpId>& writes);

// Marks `seeds` and the row-level values computed from them. Spilling these, rather than the seeds
// alone, does a row's arithmetic once and not at each element.
std::vector<bool> with_row_dependents(const Body& body, const std::vector<Placement>& placements,
                                      const std::vector<OpId>& seeds);

}  // namespace ferrite
