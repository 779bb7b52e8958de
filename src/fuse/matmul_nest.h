#pragma once

#include "ir/program.h"

namespace ferrite {

// A matmul as batches of [rows, K] by [columns, K].
struct MatmulOperands {
  Tensor activation, weight, result;
  std::optional<Tensor> bias{};
  bool allows_tf32 = false;

  // Empty unless a nest can compute it.
  static std::optional<MatmulOperands> of(const Program& program, const Matmul& matmul);

  const Expr& rows() const { return result.sizes[1]; }
  // The same work with rows for columns.
  MatmulOperands transposed() const;
};

// The first `rows` rows of the product, as a Dot over [batches, rows, columns] x [K]. `prologue` is
// the weight's map, if it is not to be loaded.
LoopNest matmul_nest(const Program& program, const MatmulOperands& x, const Expr& rows,
                     const LoopNest* prologue = nullptr);

// One nest for two matmuls with results of one shape. Where the second's K is shorter, its terms
// past that are zeros. Empty unless it is known to be no longer.
std::optional<LoopNest> with_second_product(const LoopNest& first, const LoopNest& second);

}  // namespace ferrite
