#pragma once

#include "ir/nest.h"

namespace ferrite {

inline constexpr int kScaleBlock = 128;  // terms of an fp8 Dot that may share their scales

// The matmuls in a nest: its Dots, whose terms are each an activation times a weight. All that
// precedes a factor is its prologue, and all that follows a Dot is the epilogue.
struct Contraction {
  std::vector<OpId> dots;
  std::vector<OpId> activations, weights;  // distinct
  std::vector<OpId> statistics;            // the reductions that activations need, as after a norm
  OpId streamed = kNoOp;                   // the weights' largest load
  uint64_t row_axes = 0;                   // the outer axes that no weight varies with
  uint64_t column_axes = 0;                // the others that no activation varies with

  // Empty if the nest has no such Dot, or its rows cannot be computed in any order.
  static std::optional<Contraction> of(const LoopNest& nest);
};

// What is added up in one element of a Dot.
std::vector<OpId> terms_of(const Body& body, OpId dot);

// The contraction with a step for each stored weight, where several are packed in one element. The
// shifts and masks that part them then are constants.
LoopNest with_packed_weights_unrolled(LoopNest nest);

}  // namespace ferrite
