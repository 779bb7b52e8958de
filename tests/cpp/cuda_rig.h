#pragma once

#include "targets/cuda/cuda_target.h"
#include "testing/harness.h"

namespace ferrite::testing {

// The path of the emulator, which serves as both the driver and NVRTC.
std::string emulator_library();

// The one that FERRITE_NVRTC names, or that the build found.
std::string nvrtc_library();

std::shared_ptr<Target> emulated_gpu();

// Runs on the first GPU, but tiles as for the emulator: so small a chip makes small samples take
// the schedules of large ones. Null if there is no GPU.
std::shared_ptr<Target> real_gpu();

// A Launcher for real_gpu(). Each buffer is an allocation of its exact size, for compute-sanitizer
// to guard, and is as unaligned as the host's.
void launch_on_gpu(const Variant& variant, const Shape& shape, std::span<void* const> buffers,
                   std::span<const int64_t> bytes);

}  // namespace ferrite::testing
