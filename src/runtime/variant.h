#pragma once

#include "runtime/batch.h"
#include "runtime/executable.h"
#include "runtime/host.h"

namespace ferrite {

// A recipe whose kernels are loaded.
class Variant {
 public:
  Variant(Recipe recipe, std::vector<std::shared_ptr<const LoadedKernel>> kernels)
      : recipe_(std::move(recipe)), kernels_(std::move(kernels)) {}

  const Recipe& recipe() const { return recipe_; }

  bool fits(void* stream) const;  // as LoadedKernel::fits

  void launch(std::span<const int64_t> symbols, std::span<void* const> buffers, void* stream,
              Host& host, bool report_faults = true) const {
    const KernelArguments only{symbols, buffers};
    launch({&only, 1}, stream, host, report_faults);
  }
  // The members must be independent of each other.
  void launch(std::span<const KernelArguments> batch, void* stream, Host& host,
              bool report_faults = true) const;

 private:
  Recipe recipe_;
  std::vector<std::shared_ptr<const LoadedKernel>> kernels_;
};

}  // namespace ferrite
