#pragma once

#include "codegen/target.h"

namespace ferrite {

// Paths or names for the dynamic loader.
struct CudaLibraries {
  std::string driver;
  std::string nvrtc;
  std::string cublas{};  // cuBLASLt; empty to leave matmuls to PyTorch
};

// Loads the driver and describes GPU number `device`. NVRTC is first loaded when a kernel needs it.
std::shared_ptr<Target> make_cuda_target(const CudaLibraries& libraries, int device);

// A target for an H100, or a GPU as large of another architecture, that is not there: it emits and
// builds, but cannot load or time.
std::shared_ptr<Target> make_offline_cuda_target(const std::string& nvrtc, int architecture = 90);

}  // namespace ferrite
