#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <bit>

#include "python/bindings.h"
#include "support/error.h"
#include "targets/cpu/cpu_target.h"
#include "targets/cuda/cuda_target.h"
#include "targets/cuda/driver/module.h"

namespace ferrite {

namespace nb = nanobind;
using namespace nb::literals;

namespace {

// The widest if the name is empty.
cpu::Isa isa_named(const std::string& name) {
  std::vector<std::string> names;
  for (const cpu::Isa& isa : cpu::supported_isas()) {
    if (name.empty() || isa.name == name) return isa;
    names.push_back(isa.name);
  }
  throw UserError(cat("this processor has no instruction set ", name, "; it has: ", join(names)));
}

}  // namespace

void bind_targets(nb::module_& module) {
  using Path = std::filesystem::path;  // converted in the file system's encoding
  nb::class_<Target>(module, "Target")
      .def("portable", &Target::portable)
      .def(
          "build",
          [](const Target& target, const std::string& text) { return target.build(text).size(); },
          "source"_a, nb::call_guard<nb::gil_scoped_release>(),
          "Compiles a kernel's source, and returns the binary's size.")
      .def(
          "tiles_attention",
          [](const Target& target, int dtype, std::optional<int64_t> queries,
             std::optional<int64_t> keys, int64_t depth, bool is_enabled) {
            const auto size = [](std::optional<int64_t> x) { return x ? *x : Expr::symbol(0, 1); };
            return target.tiles_attention(
                {static_cast<DType>(dtype), size(queries), size(keys), depth}, is_enabled);
          },
          "dtype"_a, "queries"_a.none(), "keys"_a.none(), "depth"_a, "is_enabled"_a,
          "Whether it has a kernel for attention with such heads, and for its gradients.")
      .def(
          "beats_fused_attention",
          [](const Target& target, int dtype, const Expr& queries, const Expr& keys,
             const Expr& depth) {
            return target.beats_fused_attention(
                {static_cast<DType>(dtype), queries, keys, depth, true});
          },
          "dtype"_a, "queries"_a, "keys"_a, "depth"_a,
          "Whether its own kernel does, under a mask.");
  module.def(
      "cpu_target",
      [](const std::vector<Path>& compiler, uintptr_t parallel_for, uintptr_t thread_count,
         const std::string& isa) {
        return make_cpu_target({compiler.begin(), compiler.end()},
                               {std::bit_cast<decltype(ThreadPool::parallel_for)>(parallel_for),
                                std::bit_cast<decltype(ThreadPool::thread_count)>(thread_count)},
                               isa_named(isa));
      },
      "compiler"_a, "parallel_for"_a, "thread_count"_a, "isa"_a = "",
      "`parallel_for` and `thread_count` are functions' addresses.");
  module.def(
      "cuda_target",
      [](const Path& driver, const Path& nvrtc, int device, const Path& cublas) {
        return make_cuda_target({driver, nvrtc, cublas}, device);
      },
      "driver"_a, "nvrtc"_a, "device"_a, "cublas"_a = "");
  module.def(
      "offline_cuda_target",
      [](const Path& nvrtc, int architecture) {
        return make_offline_cuda_target(nvrtc, architecture);
      },
      "nvrtc"_a, "architecture"_a = 90);
  module.def("unload_dropped_modules", &cuda::unload_dropped_modules,
             nb::call_guard<nb::gil_scoped_release>());
}

}  // namespace ferrite
