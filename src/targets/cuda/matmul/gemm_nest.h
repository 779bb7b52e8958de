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
  // If positive, the nest's columns come in runs of this length, `pitch` apart among the matrix's.
  int run = 0, pitch = 0;

  bool is_k_major() const { return along == kDepthAxis; }
  // The longest box of columns, dividing `most`, that never leaves a run.
  int columns_within(int most) const;
};

// The operations of a grouped matmul's nest that give each batch its own stretch of the rows, or of
// K: see grouped_nest.h.
struct GemmGroups {
  GemmAxis axis = kRowAxis;
  OpId start = kNoOp, length = kNoOp, mask = kNoOp;
};

// One matrix A, and one or more matrices B that lie the same way.
struct GemmOperands {
  TiledAccess a;
  std::vector<TiledAccess> b;
  Expr depth;  // K
};

// A further product that the epilogue only adds to the first, as it does a LoRA branch. The two
// share their sums. Its operands lie as the first's do, and are masked where its K is shorter.
struct GemmAddend {
  OpId dot = kNoOp;
  GemmOperands operands;
  double factor = 1;
};

// Each row of A is contiguous, but starts at a place that is loaded.
struct GemmGather {
  OpId is_zero = kNoOp;  // whether the row is replaced by zeros; absent for never
};

// The loads of the scales that each step along K has for its fp8 factors.
struct BlockScales {
  OpId of_a = kNoOp, of_b = kNoOp;
  bool is_by_column = false;  // B has one for each column, and not for each kScaleBlock of them
};

// A nest as the kernels see it: products that share A, and an epilogue of their sums.
struct GemmNest {
  std::vector<OpId> dots;  // one for each B
  GemmOperands operands;
  std::optional<GemmAddend> addend;
  std::optional<GemmGather> gather;
  int element_bytes = 0;  // of the operands
  // The tensor cores keep too few bits of an fp8 sum, so each step's is added to one in fp32.
  bool promotes = false;
  std::optional<BlockScales> scales;
  std::optional<GemmGroups> groups;
  // The epilogue's accesses that pass through shared memory. It makes the others directly.
  std::vector<TiledAccess> loads, stores;

  // Empty if the kernel cannot run the nest under these assumptions.
  static std::optional<GemmNest> of(const LoopNest& nest, const Assumptions& assumptions);

  bool is_grouped_along(GemmAxis axis) const { return groups && groups->axis == axis; }

  // Whether it has no groups, gather, addend or scales, which only Hopper's main loop takes.
  bool is_plain() const { return !groups && !gather && !addend && !scales; }

  // Marks the operations that are evaluated for each result.
  std::vector<bool> epilogue(const Body& body) const;
  // About how many instructions that takes.
  int epilogue_instructions(const Body& body) const;
};

// One of the matmuls that share a launch: see ir/joined_matmuls.h.
struct GemmPart {
  LoopNest nest;
  GemmNest gemm;
};

inline constexpr int kMostGemmParts = 4;

// Empty unless one main loop can run them all.
std::vector<GemmPart> gemm_parts(const LoopNest& nest, const Assumptions& assumptions);

}  // namespace ferrite::cuda
