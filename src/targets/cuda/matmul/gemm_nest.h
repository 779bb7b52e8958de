#pragma once

#include "codegen/tiling.h"
#include "ir/nest.h"

namespace ferrite::cuda {

// The axes of a matmul's nest, as fuse/matmul_nest.h orders them.
enum GemmAxis : uint8_t { kBatchAxis, kRowAxis, kColumnAxis, kDepthAxis };

// An access that the copy engine (TMA) can make: a batch of matrices whose lines are contiguous,
// and start at multiples of 16 bytes.
struct TiledAccess {
  OpId id = kNoOp;
  GemmAxis along = kDepthAxis, across = kRowAxis;  // a line, and from one line to the next
  Expr offset, line_stride, batch_stride;          // the last is 0 if all batches share the matrix

  static std::optional<TiledAccess> of(const LoopNest& nest, OpId id, GemmAxis along,
                                       GemmAxis across, const Assumptions& assumptions);

  bool is_k_major() const { return along == kDepthAxis; }
};

// A nest as the Hopper kernel sees it: products of one matrix A with one or more matrices B, and
// an epilogue of their sums.
struct GemmNest {
  DType type = DType::BF16;  // of the operands
  std::vector<OpId> dots;
  TiledAccess a;
  std::vector<TiledAccess> b;  // by dot; all lie the same way
  // The epilogue's accesses that pass through shared memory. It makes the others directly.
  std::vector<TiledAccess> loads, stores;

  // Empty if the kernel cannot run the nest under these assumptions.
  static std::optional<GemmNest> of(const LoopNest& nest, const Assumptions& assumptions);
};

}  // namespace ferrite::cuda
