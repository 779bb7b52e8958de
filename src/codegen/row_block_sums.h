#pragma once

#include "codegen/column_sums.h"

namespace ferrite {

// Cuts each SumOverRows of a matmul's nest in two. The matmul stores the sums of each block of this
// many rows, and a nest over the columns adds those up, in a fixed order, and does what follows.
RowsAndColumns sum_by_row_blocks(const LoopNest& nest, int rows, Workspaces& workspaces);

}  // namespace ferrite
