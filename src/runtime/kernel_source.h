#pragma once

#include <string>
#include <vector>

#include "support/dtype.h"
#include "sym/expr.h"

namespace ferrite {

// A value that the host computes for each launch.
struct Parameter {
  Expr size;
  // Passed instead of the size d: a multiplier m in the low word and a shift s in the high one,
  // such that x / d == (high_word(x * m) + x) >> s for 0 <= x < 2^31.
  bool reciprocal = false;

  int64_t evaluate(std::span<const int64_t> symbols) const;
  bool operator==(const Parameter&) const = default;
};

// A batch of matrices in a buffer, for a GPU's copy engine (TMA) to move boxes of. Dimensions come
// fastest first, and the first has no stride. A box is swizzled as widely as its lines are long.
struct TensorMap {
  int buffer = 0;
  int element_bytes = 0;
  Expr offset{};
  std::vector<Expr> sizes{}, strides{};
  std::vector<int> box{};
  bool rounds_to_tf32 = false;  // as it loads
};

// A kernel's text and how to launch it. Its arguments are eight bytes each: the buffers'
// addresses, then the parameters. Its tensor maps follow them.
struct KernelSource {
  std::string name;
  std::string text;
  std::vector<int> buffers;
  std::vector<Parameter> parameters;
  Expr tasks = 1;        // blocks on a GPU, units of parallel work on a CPU; nothing runs if 0
  int threads = 1;       // of a block
  int cluster = 1;       // blocks that must run at the same time
  int shared_bytes = 0;  // that a block is given at launch
  std::vector<TensorMap> tensor_maps{};
  // If positive, its one argument is a table with room for this many sets of them: see batch.h.
  int table_rows = 0;
};

// Memory between the launches of one kernel.
struct Workspace {
  DType dtype = DType::F32;
  Expr elements;
};

}  // namespace ferrite
