// The CUDA driver's interface over host memory. A launch runs at once and reports its own failure,
// where a GPU would report it later. There are three devices, two Hoppers and an Ampere, all small,
// so that small tests can fill it. A device has a primary context and a partition, as a green
// context is.
#include <dlfcn.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <filesystem>
#include <map>
#include <mutex>
#include <string>

#include "scheduler.h"

namespace {

using Event = std::chrono::steady_clock::time_point;

constexpr int kInvalidValue = 1;
constexpr int kInvalidDevice = 101;
constexpr int kInvalidImage = 200;
constexpr int kInvalidContext = 201;
constexpr int kInvalidHandle = 400;
constexpr int kNotFound = 500;
constexpr int kInvalidClusterSize = 912;

constexpr int kMultiprocessors = 2;
constexpr unsigned kMostThreads = 1024;
constexpr unsigned kLargestCluster = 16;
constexpr long kMostSharedBytes = 48 << 10;
constexpr unsigned kMostDynamicBytes = 227 << 10;

struct Context {
  int device;
  unsigned largest_cluster = kLargestCluster;
  bool is_partition = false;
  std::atomic<int> launches = 0;
};

std::array<Context, 3> primary_contexts{{{0}, {1}, {2}}};
std::array<Context, 3> partitions{{{0, 1, true}, {1, 1, true}, {2, 1, true}}};
std::mutex devices_mutex;
std::map<const void*, int> device_of;  // by module and by function
std::atomic<int> loaded_modules = 0;
std::atomic<bool> may_be_running = false;  // as a GPU would be, until it is waited for
thread_local Context* current_context = nullptr;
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
    case kInvalidHandle: *name = "CUDA_ERROR_INVALID_HANDLE"; break;
    case kInvalidClusterSize: *name = "CUDA_ERROR_INVALID_CLUSTER_SIZE"; break;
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
  *device = ordinal;
  return ordinal < 3 ? 0 : failed(kInvalidDevice, "there are three devices");
}

int cuDeviceGetName(char* name, int length, int) {
  std::snprintf(name, length, "CUDA emulator");
  return 0;
}

int cuDeviceGetAttribute(int* value, int attribute, int device) {
  switch (attribute) {
    case 16: *value = kMultiprocessors; return 0;
    case 75: *value = device < 2 ? 9 : 8; return 0;  // compute capability: Hopper and Ampere
    case 76: *value = 0; return 0;
    case 82: *value = 64 << 10; return 0;  // registers
    default: return failed(kInvalidValue, "unknown attribute");
  }
}

int cuDevicePrimaryCtxRetain(void** context, int device) {
  *context = &primary_contexts[device];
  return 0;
}

int cuCtxGetCurrent(void** context) {
  *context = current_context;
  return 0;
}

int cuCtxSetCurrent(Context* context) {
  current_context = context;
  return 0;
}

int cuCtxGetDevice(int* device) {
  if (current_context == nullptr) return failed(kInvalidContext, "no context is current");
  *device = current_context->device;
  return 0;
}

// Every stream is the current context's.
int cuStreamGetGreenCtx(void*, Context** partition) {
  if (current_context == nullptr) return failed(kInvalidContext, "no context is current");
  *partition = current_context->is_partition ? current_context : nullptr;
  return 0;
}

Context* emulated_context(int device, bool partition) {
  return &(partition ? partitions : primary_contexts)[device];
}

int emulated_launch_count(const Context* context) { return context->launches; }

void emulate_largest_cluster(Context* context, unsigned blocks) {
  context->largest_cluster = blocks;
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
  const std::lock_guard lock(devices_mutex);
  device_of[*module] = current_context->device;
  return *module != nullptr ? 0
                            : failed(kInvalidImage, written ? dlerror() : "cannot write " + path);
}

int cuModuleGetFunction(void** function, void* module, const char* name) {
  *function = dlsym(module, (std::string("emulated_") + name).c_str());
  const std::lock_guard lock(devices_mutex);
  device_of[*function] = device_of[module];
  return *function != nullptr ? 0 : failed(kNotFound, name);
}

int cuMemcpyDtoDAsync_v2(void* to, const void* from, size_t bytes, void*) {
  std::memcpy(to, from, bytes);
  return 0;
}

int cuFuncSetAttribute(void*, int, int) { return 0; }

int cuOccupancyMaxActiveClusters(int* count, const emulator::Kernel* kernel, const void*) {
  if (current_context == nullptr) return failed(kInvalidContext, "no context is current");
  *count = static_cast<int>(current_context->largest_cluster / kernel->cluster);
  return 0;
}

int cuLaunchKernelEx(const unsigned* dimensions, const emulator::Kernel* kernel, void** arguments,
                     void**) {
  const unsigned blocks = dimensions[0];
  const unsigned threads = dimensions[3];
  const unsigned dynamic_bytes = dimensions[6];
  if (current_context == nullptr) return failed(kInvalidContext, "no context is current");
  if (const std::lock_guard lock(devices_mutex); device_of[kernel] != current_context->device) {
    return failed(kInvalidHandle, "the kernel was loaded on another device");
  }
  if (kernel->cluster > current_context->largest_cluster) {
    return failed(kInvalidClusterSize, "the cluster does not fit");
  }
  if (blocks == 0 || blocks % kernel->cluster != 0 || threads == 0 ||
      threads > std::min(kernel->most_threads, kMostThreads) || dynamic_bytes > kMostDynamicBytes ||
      kernel->shared_end - kernel->shared_begin > kMostSharedBytes) {
    return failed(kInvalidValue,
                  "a grid, block or amount of shared memory that a GPU would refuse");
  }
  may_be_running = true;
  ++current_context->launches;
  const emulator::Outcome outcome =
      emulator::run_grid(*kernel, blocks, threads, dynamic_bytes, arguments);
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
