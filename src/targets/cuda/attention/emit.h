#pragma once

#include "targets/cuda/attention/plan.h"
#include "targets/cuda/emit/kernel_text.h"

namespace ferrite::cuda {

// Attention with many queries, or its gradients. The kernel's nest is the plan's. Gives
// the number of blocks.
//
// Blocks are persistent, and take *items* from a queue: 128 rows with all their keys. One producer
// warp finds the tiles of keys that the masks show, has the copy engine fetch them, and announces
// each in a *note*. Two consumer warpgroups of 64 rows multiply, evaluate the score function in
// registers, and multiply again. A backward is the same with weights that need no softmax; for the
// gradients of keys and values the rows are keys. So no sum is shared, and none needs atomics.
//
// Other cards keep those roles, with cp.async for the copy engine and mma.sync for wgmma.
Expr write_attention(KernelText& kernel, const AttentionPlan& plan);

}  // namespace ferrite::cuda
