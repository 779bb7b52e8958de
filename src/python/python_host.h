#pragma once

#include <nanobind/nanobind.h>

#include "python/dlpack.h"

namespace ferrite {

namespace nb = nanobind;

// "cuda:0"
nb::object to_python(const Device& device);

// One device's memory, and the process's log, through `ferrite._runtime`.
class PythonHost final : public Host {
 public:
  PythonHost(const nb::object& runtime, const TensorExchange& exchange, Device device);

  const Device& device() const { return device_; }
  nb::object empty(nb::handle sizes, nb::handle strides, DType dtype) const;
  void* stream() const;  // the current one

  std::shared_ptr<void> allocate(int64_t bytes) override;
  void unblocked(const std::function<void()>& work) override;
  void log(Level level, const std::string& message) override;
  void progress(int done, int total) override;

 private:
  nb::object runtime_, empty_strided_;
  nb::tuple dtypes_;
  TensorExchange exchange_;
  Device device_;
};

}  // namespace ferrite
