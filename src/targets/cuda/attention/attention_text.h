#pragma once

#include "targets/cuda/attention/plan.h"
#include "targets/cuda/emit/strip.h"

namespace ferrite::cuda {

// What the writers of an attention kernel share. Operand n passes through the Channel c<n>. `step`
// counts a block's tiles of keys, and `round` its items.
struct AttentionText {
  KernelText& kernel;
  const AttentionPlan& plan;
  SourceWriter& out = kernel.out;
  const TiledAttention& tiled = plan.tiled;

  // Defines the axes of the batch and the row tile, from `item`.
  void write_item_coordinates() const;

  // Whether the row or key at this place of its tile exists. Empty if all do.
  std::string exists(int axis, const std::string& place) const;
  // Defines that axis. A place past the end stands for the last `lanes` that exist.
  std::string coordinate(int axis, const std::string& place, int lanes = 1) const;

  std::string index(const Expr& expr) const;  // with no loaded part

  Strip strip(int axis, int lanes, int packs, std::string suffix, Lines coordinates,
              std::string live = "") const;

  // Where a noted value lies, given the `note`.
  std::string noted_array(const AttentionPlan::NotedValue& value) const;
};

// The places of the elements that wgmma leaves in a thread, as pack u and lane l number them.
struct FragmentPlaces {
  int lanes = 1;

  std::string element(bool by_lane = true) const;
  std::string half() const { return lanes == 2 ? "u % 2" : "u / 2 % 2"; }  // which of two rows
  std::string row() const { return cat("own_row + ", half(), " * 8"); }
  std::string pair() const { return cat("u / ", 4 / lanes, " * 8 + member * 2"); }  // of columns
  std::string column() const { return lanes == 2 ? pair() : pair() + " + u % 2"; }
};

}  // namespace ferrite::cuda
