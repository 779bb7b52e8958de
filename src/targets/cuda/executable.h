#pragma once

#include "run/target.h"
#include "targets/cuda/driver.h"

namespace ferrite::cuda {

// Loads a cubin. Its module stays loaded for the life of the process, since a queued launch or a
// captured graph may still refer to it.
std::unique_ptr<Executable> load_executable(std::shared_ptr<const Gpu> gpu,
                                            const KernelSource& source, const std::string& cubin);

// A kernel of one thread that waits for as many clock cycles as its argument says.
KernelSource delay_source();

// As Target::time. `delay` was loaded from delay_source().
std::vector<double> time_jobs(const Gpu& gpu, const Executable& delay, void* stream,
                              std::span<const std::function<void()>> jobs);

}  // namespace ferrite::cuda
