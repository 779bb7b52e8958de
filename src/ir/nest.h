#pragma once

#include "ir/body.h"

namespace ferrite {

// Which part of a nest's iteration space is dealt out among slices. A target may deal it in any
// way that gives each point to exactly one slice; a slice that gets nothing yields the identity.
enum class Slicing : uint8_t {
  None,
  Inner,  // a Reduce covers only its slice's share of the row
  Outer,  // a ColumnSum covers only its slice's share of the rows
};

// The fused loop form: one body over one iteration space. Outer axes are independent of each
// other; inner axes are reduced or scanned. A point of the outer axes is a *row*.
//
// Distinct buffers never overlap where one is written. A buffer that is both loaded and stored
// is accessed at one offset only, and its loads mean the value before the store.
struct LoopNest {
  std::vector<Expr> extents;  // of axes 0, 1, ...: the outer ones, then the inner ones
  int outer_rank = 0;
  Body body;
  Slicing slicing = Slicing::None;
  Expr slices = 1;  // the extent of the slice axis, whose id is rank()

  int rank() const { return static_cast<int>(extents.size()); }
  bool has_inner() const { return rank() > outer_rank; }
  std::span<const Expr> outer() const { return std::span(extents).first(outer_rank); }
  std::span<const Expr> inner() const { return std::span(extents).subspan(outer_rank); }
  uint64_t outer_mask() const { return (uint64_t{1} << outer_rank) - 1; }
  uint64_t inner_mask() const { return ((uint64_t{1} << rank()) - 1) & ~outer_mask(); }

  // The axes as expressions, with the slice axis last.
  std::vector<Expr> axes() const;
};

// How often an operation is evaluated.
enum class Level : uint8_t {
  Row,      // once a row; everything in a nest without inner axes
  Element,  // at every point
  Column,   // once for each point of the inner axes, after a ColumnSum
};

// Where each operation of a nest stands.
struct Placement {
  Level level = Level::Row;
  uint64_t axes = 0;  // those its value varies with
  // The sweeps over the row that must have finished first. A Reduce with pass p is accumulated
  // during sweep p - 1, counting from 0.
  int pass = 0;
};

std::vector<Placement> place(const LoopNest& nest);

// Drops what no write needs.
LoopNest pruned(LoopNest nest);

// Whether its rows do not depend on each other, and hold no scan or product of matrices.
bool only_maps_and_reduces(const LoopNest& nest);

// The nest with each operation replaced by what `replace` adds to the new body for it. The
// operation's inputs are already those of the new body.
LoopNest rewritten(const LoopNest& nest, const std::function<OpId(Op, Body&)>& replace);

// The same body over other axes: axis i becomes old_axes[i], an expression in the new ones.
LoopNest reindexed(const LoopNest& nest, std::vector<Expr> extents, int outer_rank,
                   std::vector<Expr> old_axes);

void append(std::string& out, const LoopNest& nest);

}  // namespace ferrite
