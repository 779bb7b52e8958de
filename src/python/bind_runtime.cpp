// The cache, and what tests and benchmarks ask of the kernel runtime.
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "python/bindings.h"
#include "run/kernel.h"

namespace ferrite {

namespace nb = nanobind;
using namespace nb::literals;

void bind_runtime(nb::module_& module) {
  module.def("set_cache_folder", &set_cache_folder, "folder"_a,
             "most_bytes"_a = kDefaultCacheBytes);
  nb::class_<Counters>(module, "Counters")
      .def_ro("builds", &Counters::builds)
      .def_ro("cache_hits", &Counters::cache_hits)
      .def_ro("timed_launches", &Counters::timed_launches)
      .def_ro("variants", &Counters::variants)
      .def_ro("seconds_preparing", &Counters::seconds_preparing)
      .def_ro("seconds_timing", &Counters::seconds_timing);
  module.def("counters", &counters, "The work done in this process so far.");
  module.def(
      "choose_variants",
      [](const Kernel& kernel, const std::vector<int64_t>& symbols, size_t buffers, int times) {
        const std::vector<void*> pointers(buffers);
        int found = 0;
        for (int i = 0; i < times; ++i) found += kernel.is_prepared(symbols, pointers) ? 1 : 0;
        return found;
      },
      "kernel"_a, "symbols"_a, "buffers"_a, "times"_a,
      "Looks a variant up as a launch does, many times, and returns how often it was there.");
}

}  // namespace ferrite
