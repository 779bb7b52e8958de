#pragma once

#include <cstring>
#include <memory>

#include "runtime/gemm.h"
#include "runtime/kernel_source.h"

namespace ferrite {

struct Launch {
  std::span<int64_t> arguments;  // as KernelSource describes
  int64_t tasks = 0;             // positive
  void* stream = nullptr;
  bool report_faults = true;           // false while tuning on made-up data
  std::span<const int64_t> symbols{};  // for the tensor maps
};

struct Copy {
  void* to = nullptr;
  const void* from = nullptr;
  int64_t bytes = 0;
};

// A binary that is loaded on a device. Safe to launch from several threads.
class LoadedKernel {
 public:
  virtual ~LoadedKernel() = default;
  virtual void launch(const Launch& launch) const = 0;
  // False if the part of the device that the stream runs on cannot hold one of its clusters.
  virtual bool fits(void* /*stream*/) const { return true; }
};

// One device, as far as running built kernels goes. All methods may be called concurrently.
class Backend {
 public:
  virtual ~Backend() = default;

  virtual std::unique_ptr<LoadedKernel> load(const KernelSource& source,
                                             const std::string& binary) const = 0;

  // Whether launches on the stream are being recorded rather than run.
  virtual bool is_capturing(void* stream) const = 0;

  // Whether the stream runs on only a part of the chip, as that of a CUDA green context does.
  virtual bool is_partitioned(void* /*stream*/) const { return false; }

  // CUDA's, such as 90; 0 for any other device, or if it is not known.
  virtual int compute_capability() const { return 0; }

  // Null if matmuls are left to the framework.
  virtual const GemmLibrary* gemm_library() const { return nullptr; }

  // Copies within the device's memory, which unless overridden is the host's.
  virtual void copy(void* /*stream*/, std::span<const Copy> copies) const {
    for (const Copy& one : copies) std::memcpy(one.to, one.from, one.bytes);
  }
};

}  // namespace ferrite
