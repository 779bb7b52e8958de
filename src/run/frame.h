#pragma once

#include "lower/program.h"
#include "run/kernel.h"

namespace ferrite {

// A tensor as it is at run time. The spans last until its buffer changes.
struct Strided {
  void* data = nullptr;
  std::optional<DType> dtype;
  bool on_host = true;
  std::span<const int64_t> sizes, strides;
};

// The objects of one run of a plan, a slot for each buffer. The bindings keep PyTorch's tensors in
// it, so the executor itself needs neither Python nor PyTorch.
class Frame {
 public:
  virtual ~Frame() = default;

  virtual Strided inspect(BufferId buffer) = 0;
  virtual int64_t read(BufferId buffer, const Binding& binding) = 0;

  // Both give the buffer its planned layout; `rearrange` keeps its elements.
  virtual void allocate(BufferId buffer, std::span<const int64_t> symbols) = 0;
  virtual void rearrange(BufferId buffer, std::span<const int64_t> symbols) = 0;
  virtual void move(BufferId from, BufferId to) = 0;
  virtual void release(BufferId buffer) = 0;

  // Runs the step's call and keeps its results.
  virtual void call(int step, std::span<const int64_t> symbols) = 0;

  virtual void* stream(const Device& device) = 0;
  virtual Host& host(const Device& device) = 0;
};

}  // namespace ferrite
