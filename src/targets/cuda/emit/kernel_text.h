#pragma once

#include <map>

#include "codegen/scalar.h"
#include "codegen/split.h"

namespace ferrite::cuda {

inline constexpr int kWarp = 32;

using Lines = std::vector<std::string>;

// A kernel's body as it is being written, and what all its writers need to know. In the text,
// axis n is the variable i<n> and buffer n is b<n>. Positions are counted in `uidx`, which has room
// for a step past the end.
struct KernelText {
  KernelText(const Phase& phase, const Assumptions& assumptions);

  // Must precede any load or store. The next kernel may then start, if this one is a step of
  // decoding or has few blocks.
  void await_earlier_kernels(bool decodes = false);

  // Has `write` go on with this text, for another nest over the same buffers.
  void write_part(const Phase& phase, const std::function<void(KernelText&)>& write);

  int block_threads() const { return tiling.outer_threads * tiling.inner_threads; }

  // A size as a `uidx`.
  std::string count(const Expr& size);

  // Statements that define the axes, slowest first, from a row-major position in a box whose
  // sides are `extents`. A step along the last side is `last_step` along its axis.
  Lines coordinates(const std::string& position, std::span<const int> ids,
                    std::span<const Expr> extents, int last_step = 1);

  void write(const Lines& lines);

  // The type of the state of a Reduce, Scan or ColumnSum.
  std::string state_type(OpId id) const;

  // Whether the operation writes a buffer that the nest also loads.
  bool overwrites_input(OpId id) const;

  const LoopNest& nest;
  const Body& body;
  const Tiling& tiling;
  const Assumptions& assumptions;
  // As place(), but a write varies with all the axes of its level: an AtomicAdd is repeated even
  // along an axis that it does not mention.
  std::vector<Placement> placements;
  IndexPrinter indices;
  SourceWriter out{1};
  std::string block = "blockIdx.x";       // its number, as a map or a reduction takes it
  std::string definitions;                // of the kernel's own helpers
  std::map<OpId, TensorMap> tensor_maps;  // number n is the argument m<n>
  int shared_bytes = 0;                   // given at launch
};

// The axes first, first + 1, ..., end - 1.
std::vector<int> axis_range(int first, int end);

// Joins the terms that are not empty.
std::string sum_of(const Lines& terms);
std::string all_of(const Lines& conditions);

// "name * factor", or just the name.
std::string times(const std::string& name, int64_t factor);

}  // namespace ferrite::cuda
