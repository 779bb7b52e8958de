#pragma once

#include "plan/segments.h"

namespace ferrite {

// A nest with its buffers and symbols numbered from 0, so that repeated layers share a kernel.
struct KernelCall {
  std::string name;
  LoopNest nest;
  std::vector<BufferId> buffers;
  std::vector<int> symbols;
};

struct Allocation {
  BufferId buffer = kNoBuffer;
  BufferId donor = kNoBuffer;  // a buffer, finished or being overwritten, whose memory it takes
};

// What happens around one step of the program.
struct Instruction {
  std::vector<Allocation> allocations{};
  std::optional<KernelCall> kernel{};
  std::vector<BufferId> received{};  // from the call, to be inspected
  std::vector<BufferId> released{};
  bool overwrites = false;  // the kernel stores a result where an operand lay
};

struct Plan {
  Program program;
  Instruction entry;                      // receives the inputs
  std::vector<Instruction> instructions;  // one a step
  Instruction exit;                       // allocates outputs that no step writes
  // By buffer: whether kernels or views rest on its layout, which is then checked on arrival.
  std::vector<bool> layout_matters;
  std::vector<Segment> segments{};  // none unless capture is on
  Device captured_device{};
};

// Decides when each buffer is made, reused and let go.
Plan make_plan(Program program, std::vector<Segment> segments = {}, bool in_place = false);

// Whether the operand is its buffer as it stands, not a view of it.
bool is_whole(const Program& program, const Tensor& operand);

void append(std::string& out, const Plan& plan);

}  // namespace ferrite
