#pragma once

#include "ir/step.h"
#include "runtime/size_check.h"

namespace ferrite {

struct Buffer {
  std::optional<TensorType> type{};  // absent for an opaque value; the offset is 0
  BufferId storage = kNoBuffer;      // the same for buffers that may overlap
  bool computed = false;             // by Ferrite's kernels, not an input or a call's result
  bool rounds = false;               // readers see the half type's rounding, stored or not
  bool kept = false;                 // it is computed even though nothing reads it
  bool in_pieces = false;            // no two of the steps that fill it store the same element
  std::vector<Binding> bindings{};
  std::vector<SizeCheck> size_checks{};  // enforced once its bindings are read
};

// Loop nests and calls over buffers, in execution order.
struct Program {
  std::vector<Buffer> buffers;
  std::vector<Tensor> values;
  std::vector<BufferId> inputs;
  std::vector<Step> steps;
  std::vector<Argument> outputs;
  int symbol_count = 0;
  // Constants that are passed at run time, so that layers which differ only in them share a kernel.
  std::vector<std::pair<int, int64_t>> fixed_symbols;
  std::vector<std::string> operators;  // by origin

  const TensorType& type_of(BufferId buffer) const;
};

// The buffers that a step touches. Each list is sorted and has no repeats.
struct Footprint {
  std::vector<BufferId> reads, writes;
};

Footprint footprint_of(const Program& program, const Step& step);

// The symbols that must have values before the step runs, in order of first mention.
std::vector<int> symbols_of(const Program& program, const Step& step);
std::vector<int> symbols_of(const LoopNest& nest);

// By buffer: whether a call or the caller gets to see it, so that it must exist as a tensor.
std::vector<bool> escaping_buffers(const Program& program);

// Drops steps and stores whose results nothing needs.
void remove_dead_work(Program& program);

std::vector<int> united(const std::vector<int>& a, const std::vector<int>& b);

void append(std::string& out, const Step& step);
void append(std::string& out, const Program& program);

}  // namespace ferrite
