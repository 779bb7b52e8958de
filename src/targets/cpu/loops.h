#pragma once

#include "targets/cpu/scope.h"

namespace ferrite::cpu {

// One axis of a Grid: a step covers `block` of its points.
struct Dimension {
  int axis = 0;
  Expr extent;
  // 0 for single points, held in i<axis>. A block runs from first<axis> to just before last<axis>.
  int64_t block = 0;

  Expr steps() const;
};

inline constexpr int64_t kWholeAxis = kNoUpperBound;

// Several axes walked by one loop, so that any run of its steps can be dealt to a thread or slice.
class Grid {
 public:
  Grid() = default;
  // Single points of the axes from `first` to just before `last`.
  Grid(const LoopNest& nest, int first, int last);

  void add(Dimension dimension) { dimensions_.push_back(std::move(dimension)); }
  void cut_in_blocks(int axis, int64_t block);
  Expr steps() const;
  void move_last(int axis) { add(take(axis).dimensions_[0]); }
  // Moves an axis out, into a grid of its own.
  Grid take(int axis);

  // Opens a loop over all steps, or over one of several equal runs of them. The variable `name`
  // counts steps from `name`_begin.
  void open(Scope& scope, std::string_view name) const;
  void open_share(Scope& scope, std::string_view name, std::string_view share,
                  std::string_view shares) const;

 private:
  void open_range(Scope& scope, std::string_view name, const std::string& begin,
                  const std::string& end) const;

  std::vector<Dimension> dimensions_;
};

// A loop over no more packs than this may be unrolled.
inline constexpr int kFewPacks = 8;

// Opens a loop over the points of the current block of an axis.
void open_points(Scope& scope, int axis);

// Writes a loop over the packs of the current block of the pack axis. A last pack that may be
// short gets a body of its own, so that the whole ones test no mask. With `slots`, the most packs
// in a block, `slot` is the pack's place.
void for_each_pack(Scope& scope, const std::function<void()>& write_body, int64_t slots = 0);

}  // namespace ferrite::cpu
