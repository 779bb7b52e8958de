#pragma once

#include <span>
#include <string>

#include "interface.h"

namespace emulator {

struct Outcome {
  int status = 0;  // a CUresult
  std::string message{};
};

// Runs a grid to its end, a cluster at a time. Each thread is a fiber that runs until it has to
// wait, so one that lacks a barrier overtakes the others and reads what they have yet to write.
// Shared memory starts as NaNs. A barrier that not all threads reach is reported.
Outcome run_grid(const Kernel& kernel, unsigned blocks, unsigned threads, unsigned dynamic_bytes,
                 void** arguments);

// Of the running thread.
const Device& running_device();
std::span<char> dynamic_shared();

}  // namespace emulator
