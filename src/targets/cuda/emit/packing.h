#pragma once

#include <optional>

#include "codegen/tiling.h"
#include "ir/nest.h"

namespace ferrite::cuda {

// Packs of `lanes` consecutive points along one axis, and what can be proved about how each
// operation of a nest differs across a pack.
class Packing {
 public:
  // Packs start at multiples of `lanes`; or, given an `anchor`, where that offset is a multiple.
  Packing(const LoopNest& nest, const Assumptions& assumptions, int axis, int lanes,
          std::optional<Expr> anchor = std::nullopt);

  int axis() const { return axis_; }
  int lanes() const { return lanes_; }

  // Whether the operation has to be done for each lane, and not once for the pack.
  bool varies(OpId id) const { return varies_[id]; }
  // Or a pack has only the one.
  bool takes_each_lane(OpId id) const { return lanes_ == 1 || varies_[id]; }

  // Whether the index has a loaded part that does.
  bool has_varying_loads(const Expr& index) const;

  // Whether the operation's index grows by one from lane to lane, under one mask for all.
  bool is_contiguous(OpId id) const;
  // And starts at a multiple of `factor`.
  bool is_aligned(OpId id, int factor) const;
  // Whether an access can move the whole pack with the widest instructions that fit in it.
  bool is_wide(OpId id) const;
  // Whether an unaligned load of small elements could be cut from wide ones, which reach less than
  // a pack beyond it.
  bool is_shifted(OpId id) const;

  // A load that starts `shift` elements into an aligned pack and ends in the next, as a window's
  // taps do. Each of the two packs is wholly masked off or not, so neighbouring taps can share
  // them.
  struct AlignedPack {
    Expr offset;
    std::vector<Expr> tests;  // it is loaded if none is negative
    bool operator==(const AlignedPack&) const = default;
  };
  struct Straddling {
    int shift = 0;
    std::vector<AlignedPack> packs;  // only one if there is no shift
  };
  // Empty unless another load of the buffer lies less than a pack away.
  std::optional<Straddling> straddling(OpId id) const;

  // An access of every n-th element whose neighbours take the others, as of the components of
  // points, or of activations beside packed weights. One aligned pack then holds them all, and this
  // access's come at `phase` in each period.
  struct Interleaving {
    int period = 1, phase = 0;
    int at_once = 1;  // elements, in one instruction
  };
  std::optional<Interleaving> interleaving(OpId id) const;

  // The mask that all the nest's writes have, if it is one for the whole pack; else kNoOp.
  OpId common_mask() const;

 private:
  Expr by_lane(const Expr& index) const;
  bool index_varies(const Op& op) const;
  std::optional<Straddling> cut_from_aligned(OpId id) const;

  const LoopNest& nest_;
  const Assumptions& assumptions_;
  int axis_, lanes_;
  std::optional<Expr> anchor_;
  std::vector<bool> varies_;
};

// The indices whose signs a load's mask tests. Empty if it needs any other value, or is no load.
std::optional<std::vector<Expr>> index_tests_of(const Body& body, const Op& op);

// The offset, contiguous along the last axis, whose alignment brings the most bytes into aligned
// packs. Empty if packs that start at multiples of `lanes` do as well.
std::optional<Expr> best_anchor(const LoopNest& nest, const Assumptions& assumptions, int lanes);

}  // namespace ferrite::cuda
