#include "targets/cuda/driver/driver.h"

#include <array>

#include "support/error.h"

namespace ferrite::cuda {

Driver::Driver(const std::string& path) : library_(path) {
  library_.bind("cuInit", init);
  library_.bind("cuDriverGetVersion", version);
  library_.bind("cuGetErrorName", error_name);
  library_.bind("cuGetErrorString", error_text);
  library_.bind("cuDeviceGet", get_device);
  library_.bind("cuDeviceGetName", device_name);
  library_.bind("cuDeviceGetAttribute", device_attribute);
  library_.bind("cuDevicePrimaryCtxRetain", retain_primary_context);
  library_.bind("cuCtxGetCurrent", current_context);
  library_.bind("cuCtxSetCurrent", set_current_context);
  library_.bind("cuCtxGetDevice", current_device);
  library_.bind("cuCtxSynchronize", wait_for_context);
  library_.bind("cuModuleLoadData", load_module);
  library_.bind("cuModuleUnload", unload_module);
  library_.bind("cuModuleGetFunction", find_function);
  library_.bind("cuFuncSetAttribute", set_function_attribute);
  library_.bind("cuLaunchKernelEx", launch);
  library_.bind("cuMemcpyDtoDAsync_v2", copy);
  library_.bind("cuOccupancyMaxActiveClusters", active_clusters);
  library_.bind("cuEventCreate", create_event);
  library_.bind("cuEventDestroy_v2", destroy_event);
  library_.bind("cuEventRecord", record_event);
  library_.bind("cuEventSynchronize", wait_for_event);
  library_.bind("cuEventElapsedTime", elapsed_milliseconds);
  library_.bind("cuStreamIsCapturing", capture_status);
  library_.bind_if_present("cuStreamGetGreenCtx", green_context_of);
  library_.bind_if_present("cuTensorMapEncodeTiled", encode_tensor_map);
}

void Driver::fail(int status, const std::string& action) const {
  const char* name = nullptr;
  const char* text = nullptr;
  const bool known = error_name(status, &name) == 0 && error_text(status, &text) == 0;
  throw UserError(cat("CUDA could not ", action, ": ",
                      known ? cat(name, " (", text, ")") : cat("error ", status)));
}

Gpu::Gpu(const std::string& driver_path, int ordinal)
    : driver_(driver_path), is_default_(ordinal == 0) {
  driver_.check(driver_.init(0), "start");
  driver_.check(driver_.get_device(&device_, ordinal), "find GPU ", ordinal);
  driver_.check(driver_.retain_primary_context(&context_, device_), "open GPU ", ordinal);
}

std::string Gpu::name() const {
  std::array<char, 256> name{};
  driver_.check(driver_.device_name(name.data(), name.size() - 1, device_), "name the GPU");
  return name.data();
}

int Gpu::attribute(Driver::Attribute attribute) const {
  int value = 0;
  driver_.check(driver_.device_attribute(&value, attribute, device_), "describe the GPU");
  return value;
}

bool Gpu::has_programmatic_launch() const {
  constexpr int kFirstToCaptureIt = 12030;
  int version = 0;
  driver_.check(driver_.version(&version), "tell its version");
  return attribute(Driver::kMajorVersion) >= 9 && version >= kFirstToCaptureIt;
}

bool Gpu::takes_large_arguments() const {
  constexpr int kFirstVersion = 12010;
  int version = 0;
  driver_.check(driver_.version(&version), "tell its version");
  return attribute(Driver::kMajorVersion) >= 7 && version >= kFirstVersion;
}

bool Gpu::is_capturing(Driver::Handle stream) const {
  int status = 0;
  // The query itself fails on the default stream while another stream captures.
  return driver_.capture_status(stream, &status) != 0 || status != 0;
}

bool Gpu::is_partitioned(Driver::Handle stream) const {
  Driver::Handle partition = nullptr;
  return driver_.green_context_of != nullptr && driver_.green_context_of(stream, &partition) == 0 &&
         partition != nullptr;
}

// The null stream is the current context's.
bool Gpu::is_current_partition() const {
  int device = 0;
  return is_partitioned(nullptr) && driver_.current_device(&device) == 0 && device == device_;
}

Gpu::Entered::Entered(const Gpu& gpu, Scope scope) : gpu_(gpu) {
  const Driver& driver = gpu.driver_;
  Driver::Handle current = nullptr;
  driver.check(driver.current_context(&current), "find the current context");
  if (current == gpu.context_) return;
  if (current != nullptr && scope == Scope::AsChosen && gpu.is_current_partition()) return;
  driver.check(driver.set_current_context(gpu.context_), "enter the GPU's context");
  // PyTorch's current device is that of the current context, or the first if there is none.
  if (current != nullptr || !gpu.is_default_) displaced_ = current;
}

Gpu::Entered::~Entered() {
  if (displaced_) gpu_.driver_.set_current_context(*displaced_);
}

}  // namespace ferrite::cuda
