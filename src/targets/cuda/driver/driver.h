#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>

#include "support/shared_library.h"
#include "support/text.h"

namespace ferrite::cuda {

// The part of the CUDA driver API that Ferrite uses. Each function returns 0 or an error code.
struct Driver {
  using Handle = void*;  // a context, module, function, stream or event

  // Values of CUdevice_attribute.
  enum Attribute : int {
    kMultiprocessors = 16,
    kMajorVersion = 75,
    kMinorVersion = 76,
    kRegistersPerMultiprocessor = 82,
  };
  // Values of CUfunction_attribute.
  static constexpr int kMostDynamicSharedBytes = 8;
  static constexpr int kAllowLargeClusters = 14;

  // A CUtensorMap.
  struct alignas(128) EncodedMap {
    std::array<uint64_t, 16> opaque;
  };

  // A CUlaunchAttribute.
  struct LaunchAttribute {
    enum Id : int {
      kClusterDimension = 4,
      // Programmatic dependent launch (PDL): a kernel may start before the one ahead has drained.
      kProgrammaticLaunch = 6,
    };
    alignas(8) Id id;
    alignas(8) std::array<int, 16> value;
  };

  // A CUlaunchConfig.
  struct Grid {
    std::array<unsigned, 3> blocks, threads;
    unsigned shared_bytes = 0;
    Handle stream = nullptr;
    const LaunchAttribute* attributes = nullptr;
    unsigned attribute_count = 0;
  };

  explicit Driver(const std::string& path);

  // Throws a UserError that says what was being done, and names the error.
  template <typename... Parts>
  void check(int status, const Parts&... action) const {
    if (status != 0) fail(status, cat(action...));
  }

  int (*init)(unsigned flags);
  int (*version)(int* version);
  int (*error_name)(int status, const char** name);
  int (*error_text)(int status, const char** text);
  int (*get_device)(int* device, int ordinal);
  int (*device_name)(char* name, int length, int device);
  int (*device_attribute)(int* value, int attribute, int device);
  int (*retain_primary_context)(Handle* context, int device);
  int (*current_context)(Handle* context);
  int (*set_current_context)(Handle context);
  int (*current_device)(int* device);
  int (*wait_for_context)();
  int (*load_module)(Handle* module, const void* image);
  int (*unload_module)(Handle module);
  int (*find_function)(Handle* function, Handle module, const char* name);
  int (*set_function_attribute)(Handle function, int attribute, int value);
  int (*launch)(const Grid* grid, Handle function, void** arguments, void** extra);
  int (*copy)(void* to, const void* from, size_t bytes, Handle stream);
  int (*active_clusters)(int* count, Handle function, const Grid* grid);
  int (*create_event)(Handle* event, unsigned flags);
  int (*destroy_event)(Handle event);
  int (*record_event)(Handle event, Handle stream);
  int (*wait_for_event)(Handle event);
  int (*elapsed_milliseconds)(float* milliseconds, Handle start, Handle end);
  int (*capture_status)(Handle stream, int* status);
  int (*green_context_of)(Handle stream, Handle* context);  // null before CUDA 12.4
  // Null before CUDA 12.
  int (*encode_tensor_map)(EncodedMap* map, int type, unsigned rank, uint64_t address,
                           const uint64_t* sizes, const uint64_t* strides, const unsigned* box,
                           const unsigned* steps, int interleave, int swizzle, int promotion,
                           int fill);

 private:
  [[noreturn]] void fail(int status, const std::string& action) const;

  SharedLibrary library_;
};

// One GPU and its primary context, which PyTorch shares.
class Gpu {
 public:
  Gpu(const std::string& driver_path, int ordinal);

  const Driver& driver() const { return driver_; }
  std::string name() const;
  int attribute(Driver::Attribute attribute) const;
  bool has_programmatic_launch() const;
  // Whether a kernel's arguments may have nearly 32 KiB, and not 4.
  bool takes_large_arguments() const;
  // These two only while the GPU is entered.
  bool is_capturing(Driver::Handle stream) const;
  bool is_partitioned(Driver::Handle stream) const;

  enum class Scope : uint8_t {
    AsChosen,  // within the partition that the user has made current, if it is of this GPU
    Whole,     // for what must outlive any partition
  };

  // The device guard: makes the GPU's context current on this thread while it lives.
  class Entered {
   public:
    explicit Entered(const Gpu& gpu, Scope scope = Scope::AsChosen);
    ~Entered();
    Entered(const Entered&) = delete;
    Entered& operator=(const Entered&) = delete;

   private:
    const Gpu& gpu_;
    std::optional<Driver::Handle> displaced_;
  };

 private:
  bool is_current_partition() const;

  Driver driver_;
  bool is_default_;  // of a thread that has not chosen a device
  int device_ = 0;
  Driver::Handle context_ = nullptr;
};

}  // namespace ferrite::cuda
