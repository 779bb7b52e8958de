#pragma once

#include "codegen/tiled_attention.h"
#include "codegen/tiling.h"

namespace ferrite::cuda {

inline constexpr int kHalvesInALine = 64;  // of a slab of shared memory, under the widest swizzle

// A matrix that passes through shared memory, with a line for each row or key of a tile.
struct AttentionOperand {
  // Where the copy engine finds it: element e of line n is at base + n * stride + e.
  struct Source {
    int buffer = 0;
    Expr base, stride;

    bool operator==(const Source&) const = default;
  };

  OpId id = kNoOp;
  int element_axis = 0;
  int length = 0;                // of a line
  bool is_streamed = false;      // its lines are keys, so that each step has a tile of its own
  std::optional<Source> source;  // without one the producer computes each element
  bool is_contracted = false, is_weighed = false;

  int slabs() const { return (length + kHalvesInALine - 1) / kHalvesInALine; }
};

// Each matrix once, though it be a factor of several products.
struct AttentionOperands {
  AttentionOperands(const TiledAttention& tiled, const Assumptions& assumptions);

  std::vector<AttentionOperand> all;
  std::vector<int> lefts, rights;  // by Contract, positions in `all`
  std::vector<int> values;         // by sum
};

}  // namespace ferrite::cuda
