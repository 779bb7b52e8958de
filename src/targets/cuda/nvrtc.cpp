#include "targets/cuda/nvrtc.h"

#include "support/error.h"
#include "support/shared_library.h"

namespace ferrite::cuda {

struct Nvrtc::Api {
  using Program = void*;

  Api(const std::string& path, Output output) : library(path) {
    library.bind("nvrtcVersion", version);
    library.bind("nvrtcGetErrorString", error_text);
    library.bind("nvrtcCreateProgram", create);
    library.bind("nvrtcDestroyProgram", destroy);
    library.bind("nvrtcCompileProgram", compile);
    library.bind("nvrtcGetProgramLogSize", log_size);
    library.bind("nvrtcGetProgramLog", log);
    library.bind(output == Output::Ptx ? "nvrtcGetPTXSize" : "nvrtcGetCUBINSize", image_size);
    library.bind(output == Output::Ptx ? "nvrtcGetPTX" : "nvrtcGetCUBIN", image);
  }

  void check(int status) const {
    if (status != 0) throw UserError(cat("NVRTC failed: ", error_text(status)));
  }

  std::string read(Program program, int (*measure)(Program, size_t*),
                   int (*copy)(Program, char*)) const {
    size_t size = 0;
    check(measure(program, &size));
    std::string bytes(size, '\0');
    check(copy(program, bytes.data()));
    return bytes;
  }

  SharedLibrary library;
  int (*version)(int* major, int* minor);
  const char* (*error_text)(int status);
  int (*create)(Program* program, const char* text, const char* name, int header_count,
                const char* const* headers, const char* const* header_names);
  int (*destroy)(Program* program);
  int (*compile)(Program program, int flag_count, const char* const* flags);
  int (*log_size)(Program program, size_t* size);
  int (*log)(Program program, char* log);
  int (*image_size)(Program program, size_t* size);
  int (*image)(Program program, char* image);
};

// A cubin for Hopper runs on no other chip anyway, so it may use that chip's own instructions.
// Contraction is off because it would let two readers of one value see different numbers.
Nvrtc::Nvrtc(std::string path, int architecture, Output output)
    : path_(std::move(path)),
      output_(output),
      flags_{cat("--gpu-architecture=", output == Output::Ptx ? "compute_" : "sm_", architecture,
                 output == Output::Cubin && architecture == 90 ? "a" : ""),
             "--std=c++17", "--fmad=false", "--disable-warnings"} {}

Nvrtc::~Nvrtc() = default;

const Nvrtc::Api& Nvrtc::api() const {
  const std::lock_guard lock(loading_);
  try {
    if (!api_) api_ = std::make_unique<Api>(path_, output_);
  } catch (const UserError& error) {
    throw UserError(cat("Ferrite needs NVRTC to build GPU kernels: ", error.what()));
  }
  return *api_;
}

std::string Nvrtc::fingerprint() const {
  int major = 0;
  int minor = 0;
  api().check(api().version(&major, &minor));
  return cat("NVRTC ", major, ".", minor, " ", join(flags_, " "));
}

std::string Nvrtc::compile(const std::string& text) const {
  const Api& nvrtc = api();
  Api::Program program = nullptr;
  nvrtc.check(nvrtc.create(&program, text.c_str(), "kernel.cu", 0, nullptr, nullptr));
  const std::unique_ptr<Api::Program, int (*)(Api::Program*)> owner(&program, nvrtc.destroy);
  std::vector<const char*> flags;
  for (const std::string& flag : flags_) flags.push_back(flag.c_str());
  if (const int status = nvrtc.compile(program, static_cast<int>(flags.size()), flags.data())) {
    const std::string log = nvrtc.read(program, nvrtc.log_size, nvrtc.log);
    throw BuildError(
        cat("NVRTC could not build a kernel (", nvrtc.error_text(status), "):\n", log.c_str()));
  }
  return nvrtc.read(program, nvrtc.image_size, nvrtc.image);
}

}  // namespace ferrite::cuda
