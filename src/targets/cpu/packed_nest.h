#pragma once

#include <optional>

#include "codegen/tiling.h"
#include "ir/nest.h"

namespace ferrite::cpu {

// A nest seen in packs along one axis: which values are vectors, and what each sweep over a row
// must get done.
class PackedNest {
 public:
  PackedNest(const LoopNest& nest, Skeleton skeleton, const Chip& chip);

  const LoopNest& nest() const { return nest_; }
  const Chip& chip() const { return chip_; }
  const Body& body() const { return nest_.body; }
  const Op& operator[](OpId id) const { return nest_.body[id]; }

  int axis() const { return axis_; }
  // As many as fill a vector with the widest type that is held in packs.
  int lanes() const { return lanes_; }

  // The axes at whose every point the operation must be evaluated anew.
  uint64_t axes(OpId id) const { return axes_[id]; }
  bool is_packed(OpId id) const { return ((axes_[id] >> axis_) & 1) != 0; }
  bool is_per_element(OpId id) const { return (axes_[id] & nest_.inner_mask()) != 0; }

  // The size by which an index grows with each step along an axis, if there is one.
  std::optional<Expr> stride(const Expr& index, int axis) const;

  // Whether a contiguous access always moves whole packs that are aligned to their size.
  bool is_aligned(OpId access, const Assumptions& known) const;

  // Where a load picks from a table that a few registers hold, the atom that says which entry.
  std::optional<Expr> table_entry(OpId id) const;

  // Where the body loads four neighbouring elements alike, as the fields of a record: which this
  // is.
  std::optional<int> place_in_quad(OpId load) const;

  // Whether an access runs across a tile along `across`, and can be moved as a whole.
  bool is_transposed(OpId id, int across) const;

  // For each sweep, the Reduces that it feeds and the writes that it makes.
  const std::vector<std::vector<OpId>>& sweeps() const { return sweeps_; }
  // The writes made once a row, after its sweeps.
  const std::vector<OpId>& row_writes() const { return row_writes_; }

  // Marks the values that these Reduces and writes take, short of those that are `known`. The
  // result of an earlier Reduce needs nothing.
  std::vector<bool> operands_of(const std::vector<OpId>& effects,
                                const std::function<bool(OpId)>& known = nullptr) const;

  // Whether the operation is a Store that adds its row's term to a ColumnSum.
  bool sums_columns(OpId id) const;
  // The type that a Scan accumulates in.
  DType scan_type(OpId id) const;

 private:
  void find_axes();
  void choose_lanes();
  void plan_sweeps(const std::vector<Placement>& placements);

  const LoopNest& nest_;
  const Chip& chip_;
  int axis_;
  int lanes_ = 1;
  std::vector<uint64_t> axes_;
  std::vector<std::vector<OpId>> sweeps_;
  std::vector<OpId> row_writes_;
};

}  // namespace ferrite::cpu
