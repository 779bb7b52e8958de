#pragma once

#include "plan/segments.h"
#include "run/kernel.h"

namespace ferrite {

// A tensor as it is at run time. The spans last until its buffer changes.
struct Strided {
  void* data = nullptr;
  std::optional<DType> dtype;
  bool on_host = true;
  std::span<const int64_t> sizes, strides;
  int64_t element_bytes = 0;
};

class Frame;

// A segment's launches as a device graph.
class Recording {
 public:
  virtual ~Recording() = default;

  // False while a result that it keeps has another holder, and once it is gone.
  virtual bool is_ready() const = 0;
  // It lets its memory go when an input that it reads by address does.
  virtual bool is_gone() const = 0;
  // Replays it on the current stream, and gives the frame the results that it keeps.
  virtual void replay(Frame& frame) = 0;
};

struct RecordingRequest {
  const Device& device;
  const Segment& segment;
  const std::vector<BufferId>& shared;  // the inputs that are not copied
};

// The objects of one run of a plan, a slot for each buffer. The bindings keep PyTorch's tensors in
// it, so the executor itself needs neither Python nor PyTorch.
class Frame {
 public:
  virtual ~Frame() = default;

  virtual Strided inspect(BufferId buffer) = 0;
  virtual int64_t read(BufferId buffer, const Binding& binding) = 0;

  // These give the buffer its planned layout. `rearrange` keeps its elements, and `move` takes the
  // memory of another.
  virtual void allocate(BufferId buffer, std::span<const int64_t> symbols) = 0;
  virtual void rearrange(BufferId buffer, std::span<const int64_t> symbols) = 0;
  virtual void move(BufferId from, BufferId to, std::span<const int64_t> symbols) = 0;
  virtual void release(BufferId buffer) = 0;

  // Runs the step's call and keeps its results.
  virtual void call(int step, std::span<const int64_t> symbols) = 0;

  // Records what `launch` does on a new frame, which holds the shared inputs. Null if that fails,
  // after a warning.
  virtual std::unique_ptr<Recording> record(const RecordingRequest& request,
                                            const std::function<void(Frame&)>& launch) = 0;

  // Has the allocator give back the memory that it has cached.
  virtual void reclaim(const Device& device) = 0;

  virtual void* stream(const Device& device) = 0;
  virtual Host& host(const Device& device) = 0;
};

}  // namespace ferrite
