#pragma once

#include "codegen/target.h"
#include "runtime/tuner.h"
#include "support/options.h"

// Kernels that schedule, emit, build and tune a variant when a launch first needs it.
namespace ferrite {

// Equal nests on one target with equal options share a kernel, for as long as one is in use.
std::shared_ptr<Kernel> jit_kernel(const std::string& name, const LoopNest& nest,
                                   const std::shared_ptr<Target>& target, const Options& options,
                                   int batch = 1);

// Builds and tunes the variants that these launches need, as Tuner::prepare does. All the kernels
// came from `jit_kernel`, for one device.
void prepare_kernels(std::span<const Upcoming> launches, void* stream, Host& host);

// A launch that may happen, some of whose symbols have no known value.
struct PartialLaunch {
  Kernel* kernel = nullptr;
  std::vector<std::optional<int64_t>> symbols;
};

// Makes enough variants that no launch of these kernels, at any size, needs a compiler.
void complete_kernels(std::span<const PartialLaunch> launches, void* stream, Host& host);

// Builds what `prepare_kernels` would, without touching the device. A launch waits for these
// builds.
void build_into_cache(std::span<const Upcoming> launches, Host& host);

}  // namespace ferrite
