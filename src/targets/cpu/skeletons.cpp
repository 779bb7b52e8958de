#include "targets/cpu/skeletons.h"

#include <algorithm>

#include "sym/bounds.h"

namespace ferrite::cpu {

Expr open_thread_loop(Scope& scope, const Grid& grid) {
  grid.open_share(scope, "step", "share", "shares");
  return scope.packed().body().has(OpKind::AtomicAdd) ? min(grid.steps(), 1) : grid.steps();
}

void open_row_blocks(Scope& scope, const std::vector<OpId>& sweep, int64_t block,
                     const std::function<void()>& flush) {
  const PackedNest& packed = scope.packed();
  const LoopNest& nest = packed.nest();
  const bool sliced = nest.slicing == Slicing::Inner;
  const bool accumulates = std::any_of(sweep.begin(), sweep.end(), [&](OpId id) {
    return packed[id].kind == OpKind::Reduce && packed[id].reducer() != Reducer::Max &&
           packed[id].reducer() != Reducer::Min;
  });
  const bool flushes = accumulates && !is_at_most(product(nest.inner()), block);

  Grid blocks(nest, nest.outer_rank, nest.rank());
  blocks.cut_in_blocks(nest.rank() - 1, flushes || sliced ? block : kWholeAxis);
  if (sliced) {
    blocks.open_share(scope, "block", cat("i", nest.rank()), scope.size(nest.slices));
  } else {
    blocks.open(scope, "block");
  }
  if (flushes) {
    scope.open("if (block != block_begin)");
    flush();
    scope.close();
  }
}

}  // namespace ferrite::cpu
