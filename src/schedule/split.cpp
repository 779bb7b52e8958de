#include "schedule/split.h"

namespace ferrite {

Expr slices_to_fill(const Chip& chip, int per_core, const Expr& tasks, const Expr& work,
                    int64_t least_work) {
  // Rounded down: a few tasks too many would cost a whole further round.
  const Expr wanted = floor_div(int64_t{chip.cores} * per_core, max(tasks, 1));
  return max(min(wanted, floor_div(work, least_work)), 1);
}

}  // namespace ferrite
