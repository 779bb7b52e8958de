#pragma once

#include "ir/program.h"

namespace ferrite {

// A nest with its buffers and symbols numbered from 0, so that repeated layers share a kernel.
struct NumberedNest {
  std::string name;
  LoopNest nest;
  std::vector<BufferId> buffers;
  std::vector<int> symbols;
  int batch = 1;  // as KernelCall has it
};

// `nest` is the step's, or a part of it. `overwritten` maps operands to the results that take their
// memory.
NumberedNest numbered(const Program& program, const Step& step, const LoopNest& nest,
                      const std::map<BufferId, BufferId>& overwritten = {});

}  // namespace ferrite
