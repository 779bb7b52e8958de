#pragma once

#include "ir/program.h"

// Reductions along a product's rows, such as a norm's or the maximum before a cast to fp8. No tile
// holds a whole row, so the epilogue reduces blocks of columns, and a small nest finishes. These
// functions add buffers to the program.
namespace ferrite {

struct ReducingMatmul {
  LoopNest nest;
  // The first finishes the reductions. A second does what needs both them and the elements.
  std::vector<LoopNest> sequels;
};

// Whether that spares the reader a pass over its elements.
bool gains_from_block_reductions(const LoopNest& reader);

// Empty unless the reader takes sums or maxima of the host's results, in their order, in one sweep.
std::optional<ReducingMatmul> with_block_reductions(Program& program, const Device& device,
                                                    const LoopNest& host, const LoopNest& reader);

// A norm and a matmul of its rows, where the scale of each row has moved behind the product. The
// norm's elements then need none of its reductions.
struct MovedRowScale {
  LoopNest norm, matmul;
  BufferId normalised = kNoBuffer;  // which neither touches any more
};
std::optional<MovedRowScale> with_row_scale_moved(Program& program, const LoopNest& norm,
                                                  const LoopNest& matmul);

// A new buffer that kernels fill.
BufferId add_buffer(Program& program, const Device& device, DType dtype, const Expr& elements);

}  // namespace ferrite
