// The CUDA driver's interface over host memory. A launch runs at once and reports its own failure,
// where a GPU would report it later. The device is a small Hopper, so that small tests can fill it.
#include <dlfcn.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <filesystem>
#include <string>

#include "scheduler.h"

namespace {

using Event = std::chrono::steady_clock::time_point;

constexpr int kInvalidValue = 1;
constexpr int kInvalidDevice = 101;
constexpr int kInvalidImage = 200;
constexpr int kInvalidContext = 201;
constexpr int kNotFound = 500;

constexpr int kMultiprocessors = 2;
constexpr unsigned kMostThreads = 1024;
constexpr unsigned kLargestCluster = 16;
constexpr long kMostSharedBytes = 48 << 10;

int primary_context = 0;
std::atomic<int> loaded_modules = 0;
std::atomic<bool> may_be_running = false;  // as a GPU would be, until it is waited for
thread_local void* current_context = nullptr;
thread_local std::string last_failure;

int failed(int status, std::string message) {
  last_failure = std::move(message);
  return status;
}

}  // namespace

extern "C" {

int cuInit(unsigned) { return 0; }

int cuDriverGetVersion(int* version) {
  *version = 13000;
  return 0;
}

int cuGetErrorName(int status, const char** name) {
  switch (status) {
    case kInvalidValue: *name = "CUDA_ERROR_INVALID_VALUE"; break;
    case kInvalidDevice: *name = "CUDA_ERROR_INVALID_DEVICE"; break;
    case kInvalidImage: *name = "CUDA_ERROR_INVALID_IMAGE"; break;
    case kInvalidContext: *name = "CUDA_ERROR_INVALID_CONTEXT"; break;
    case kNotFound: *name = "CUDA_ERROR_NOT_FOUND"; break;
    case emulator::kAssertionFailed: *name = "CUDA_ERROR_ASSERT"; break;
    case emulator::kMisalignedAddress: *name = "CUDA_ERROR_MISALIGNED_ADDRESS"; break;
    default: *name = "CUDA_ERROR_LAUNCH_FAILED";
  }
  return 0;
}

int cuGetErrorString(int, const char** text) {
  *text = last_failure.c_str();
  return 0;
}

int cuDeviceGet(int* device, int ordinal) {
  *device = 0;
  return ordinal == 0 ? 0 : failed(kInvalidDevice, "there is one device");
}

int cuDeviceGetName(char* name, int length, int) {
  std::snprintf(name, length, "CUDA emulator");
  return 0;
}

int cuDeviceGetAttribute(int* value, int attribute, int) {
  switch (attribute) {
    case 16: *value = kMultiprocessors; return 0;
    case 75: *value = 9; return 0;  // compute capability
    case 76: *value = 0; return 0;
    case 82: *value = 64 << 10; return 0;  // registers
    default: return failed(kInvalidValue, "unknown attribute");
  }
}

int cuDevicePrimaryCtxRetain(void** context, int) {
  *context = &primary_context;
  return 0;
}

int cuCtxGetCurrent(void** context) {
  *context = current_context;
  return 0;
}

int cuCtxSetCurrent(void* context) {
  current_context = context;
  return 0;
}

int cuCtxSynchronize() {
  if (current_context == nullptr) return failed(kInvalidContext, "no context is current");
  may_be_running = false;
  return 0;
}

int emulated_module_count() { return loaded_modules; }

int cuModuleUnload(void* module) {
  if (may_be_running) return failed(kInvalidValue, "a kernel may still be running");
  dlclose(module);
  --loaded_modules;
  return 0;
}

int cuModuleLoadData(void** module, const char* image) {
  if (current_context == nullptr) return failed(kInvalidContext, "no context is current");
  uint64_t length = 0;
  std::memcpy(&length, image, sizeof length);
  std::string path = std::filesystem::temp_directory_path() / "cuda-emulator-XXXXXX";
  const int file = mkstemp(path.data());
  const bool written = write(file, image + sizeof length, length) == static_cast<ssize_t>(length);
  close(file);
  *module = written ? dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL) : nullptr;
  unlink(path.c_str());
  if (*module != nullptr) ++loaded_modules;
  return *module != nullptr ? 0
                            : failed(kInvalidImage, written ? dlerror() : "cannot write " + path);
}

int cuModuleGetFunction(void** function, void* module, const char* name) {
  *function = dlsym(module, (std::string("emulated_") + name).c_str());
  return *function != nullptr ? 0 : failed(kNotFound, name);
}

int cuFuncSetAttribute(void*, int, int) { return 0; }

int cuLaunchKernelEx(const unsigned* dimensions, const emulator::Kernel* kernel, void** arguments,
                     void**) {
  const unsigned blocks = dimensions[0];
  const unsigned threads = dimensions[3];
  if (current_context == nullptr) return failed(kInvalidContext, "no context is current");
  if (blocks == 0 || blocks % kernel->cluster != 0 || kernel->cluster > kLargestCluster ||
      threads == 0 || threads > std::min(kernel->most_threads, kMostThreads) ||
      kernel->shared_end - kernel->shared_begin > kMostSharedBytes) {
    return failed(kInvalidValue,
                  "a grid, block or amount of shared memory that a GPU would refuse");
  }
  may_be_running = true;
  const emulator::Outcome outcome = emulator::run_grid(*kernel, blocks, threads, arguments);
  return outcome.status == 0 ? 0 : failed(outcome.status, outcome.message);
}

int cuEventCreate(Event** event, unsigned) {
  *event = new Event();
  return 0;
}

int cuEventDestroy_v2(Event* event) {
  delete event;
  return 0;
}

int cuEventRecord(Event* event, void*) {
  *event = std::chrono::steady_clock::now();
  return 0;
}

int cuEventSynchronize(Event*) { return 0; }

int cuEventElapsedTime(float* milliseconds, const Event* start, const Event* end) {
  *milliseconds = std::chrono::duration<float, std::milli>(*end - *start).count();
  return 0;
}

// Every stream but the default one says that it captures. Its launches run all the same.
int cuStreamIsCapturing(void* stream, int* status) {
  *status = stream == nullptr ? 0 : 1;
  return 0;
}
}
