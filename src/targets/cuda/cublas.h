#pragma once

#include "run/matrix_library.h"
#include "targets/cuda/driver.h"

namespace ferrite::cuda {

// cuBLASLt. Throws a UserError if it cannot be loaded.
std::unique_ptr<MatrixLibrary> load_cublas(const std::string& path, std::shared_ptr<const Gpu> gpu);

}  // namespace ferrite::cuda
