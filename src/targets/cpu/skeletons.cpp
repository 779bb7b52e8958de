#include "targets/cpu/skeletons.h"

#include <algorithm>

#include "support/integer.h"
#include "sym/bounds.h"
#include "sym/polynomial.h"

namespace ferrite::cpu {

int parting_axis(const LoopNest& nest) {
  for (int axis = 0; axis < nest.outer_rank; ++axis) {
    const auto parts = [&](const Op& op) {
      if (!op.is_atomic()) return true;
      // The position must be a digit of the offset.
      const std::optional<Expr> stride = stride_of(op.index[0], axis);
      if (!stride || *stride == 0 || !is_nonnegative(*stride)) return false;
      const Expr digits = floor_div(op.index[0], *stride);
      return digits == nest.axes()[axis] || mod(digits, nest.extents[axis]) == nest.axes()[axis];
    };
    if (std::all_of(nest.body.begin(), nest.body.end(), parts)) return axis;
  }
  return -1;
}

Expr open_thread_loop(Scope& scope, const Grid& grid) {
  grid.open_share(scope, "step", "share", "shares");
  return scope.packed().body().has_atomics() ? min(grid.steps(), 1) : grid.steps();
}

void open_row_blocks(Scope& scope, const std::vector<OpId>& sweep, int64_t longest_row,
                     const std::function<void()>& flush) {
  const PackedNest& packed = scope.packed();
  const LoopNest& nest = packed.nest();
  const bool sliced = nest.slicing == Slicing::Inner;
  const bool accumulates = std::any_of(sweep.begin(), sweep.end(), [&](OpId id) {
    return packed[id].kind == OpKind::Reduce && packed[id].reducer() != Reducer::Max &&
           packed[id].reducer() != Reducer::Min;
  });
  const int64_t step = packed.axis() < nest.outer_rank ? 1 : packed.lanes();
  const int64_t block = kBlockSteps * step;
  const bool flushes =
      accumulates && longest_row > block && !is_at_most(product(nest.inner()), block);

  Grid blocks(nest, nest.outer_rank, nest.rank());
  blocks.cut_in_blocks(nest.rank() - 1, flushes || sliced ? block : kWholeAxis);
  if (sliced) {
    blocks.open_share(scope, "block", cat("i", nest.rank()), scope.size(nest.slices));
  } else {
    blocks.open(scope, "block");
  }
  if (flushes) {
    // Where the last axis is short, several of its runs make up a block.
    const Expr& run = nest.extents.back();
    const int64_t runs =
        run.is_constant() ? power_of_two_at_most(block / std::max(run.constant(), step)) : 1;
    scope.open("if (block != block_begin", runs > 1 ? cat(" && uidx(block) % ", runs, " == 0") : "",
               ")");
    flush();
    scope.close();
  }
}

}  // namespace ferrite::cpu
