#pragma once

#include "loop/nest.h"
#include "run/size_program.h"
#include "schedule/tiling.h"

namespace ferrite {

// Which of a kernel's guards a launch passes.
struct Facts {
  bool aligned_pointers = false;
  bool aligned_sizes = false;
  bool narrow_indices = false;

  static constexpr int kCombinations = 8;
  int ordinal() const {
    return (aligned_pointers ? 4 : 0) + (aligned_sizes ? 2 : 0) + (narrow_indices ? 1 : 0);
  }
  bool operator==(const Facts&) const = default;
};

void append(std::string& out, Facts facts);

// The checks that let generated code use wide accesses and 32-bit indices. They are few and
// coarse, because each outcome is a variant to build.
class Guards {
 public:
  Guards(const LoopNest& nest, const Chip& chip);

  // With no buffers, pointers are taken to be aligned. Unaligned ones are rare, so they all share
  // the variant that assumes nothing.
  Facts check(std::span<const int64_t> symbols, std::span<void* const> buffers = {}) const;

  Assumptions assumptions(Facts facts) const;

  int modulus() const { return modulus_; }
  const std::vector<Expr>& multiples() const { return multiples_; }

 private:
  uintptr_t pointer_mask_;
  int modulus_;
  std::vector<int> streamed_buffers_;
  std::vector<Expr> multiples_;
  SizeProgram sizes_;  // the multiples, then the magnitudes that can pass the limit
};

}  // namespace ferrite
