// Compiling a graph, running it, and asking what was done.
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "lower/registry.h"
#include "python/bindings.h"
#include "python/python_program.h"

namespace ferrite {
namespace {

using namespace nb::literals;
using Names = std::vector<std::string>;
using Targets = std::vector<std::pair<Device, std::shared_ptr<Target>>>;

void construct(PythonProgram* program, Graph& graph, const Targets& given, const Options& options,
               const std::optional<CaptureRequest>& capture, nb::list objects,
               const nb::object& runtime, const nb::object& trace) {
  std::vector<DeviceTarget> targets;
  for (const auto& [device, target] : given) targets.push_back({device, target});
  Tracer tracer;
  if (!trace.is_none()) {
    tracer = [&](const std::string& stage, const std::string& text) {
      const nb::gil_scoped_acquire gil;
      trace(stage, text);
    };
  }
  Compiled compiled;
  {
    const nb::gil_scoped_release released;
    compiled = compile(std::move(graph), targets, options, capture, tracer);
  }
  new (program) PythonProgram(std::move(compiled), std::move(objects), runtime);
}

std::vector<std::pair<std::shared_ptr<Kernel>, Names>> launches_of(const PythonProgram& self) {
  const Executor& executor = *self.compiled().executor;
  const Program& program = executor.plan().program;
  std::vector<std::pair<std::shared_ptr<Kernel>, Names>> launches;
  for (size_t step = 0; step < program.steps.size(); ++step) {
    if (program.steps[step].call) continue;
    Names& ops = launches.emplace_back(executor.kernels()[step], Names{}).second;
    for (const int origin : program.steps[step].origins) ops.push_back(program.operators[origin]);
  }
  return launches;
}

// Each with the reason that it is not lowered.
std::vector<std::pair<std::string, std::string>> calls_of(const PythonProgram& self,
                                                          CallKind kind) {
  std::vector<std::pair<std::string, std::string>> calls;
  for (const Step& step : self.compiled().executor->plan().program.steps) {
    if (!step.call || step.call->kind != kind) continue;
    calls.emplace_back(step.call->node.op, self.compiled().fallback_reasons[step.origins[0]]);
  }
  return calls;
}

// The operators of each, and those that cannot be captured with their reasons.
using SegmentSummary = std::pair<Names, std::vector<std::pair<std::string, std::string>>>;

std::vector<SegmentSummary> segments_of(const PythonProgram& self) {
  const Plan& plan = self.compiled().executor->plan();
  std::vector<SegmentSummary> summaries;
  for (const Segment& segment : plan.segments) {
    auto& [ops, cuts] = summaries.emplace_back();
    for (int step = segment.begin; step < segment.end; ++step) {
      for (const int origin : plan.program.steps[step].origins)
        ops.push_back(plan.program.operators[origin]);
    }
    for (const Cut& cut : segment.cuts) cuts.emplace_back(cut.op, cut.reason);
  }
  return summaries;
}

}  // namespace

void bind_program(nb::module_& module) {
  nb::enum_<Search>(module, "Search")
      .value("NONE", Search::None)
      .value("QUICK", Search::Quick)
      .value("WIDE", Search::Wide);
  nb::class_<Options>(module, "Options")
      .def(
          "__init__",
          [](Options* options, bool upcast, Search search, bool tune_ahead, bool deterministic,
             bool allows_tf32, const Names& disabled) {
            new (options) Options{upcast,        search,      tune_ahead,
                                  deterministic, allows_tf32, {disabled.begin(), disabled.end()}};
          },
          "upcast_to_fp32"_a, "search"_a, "tune_ahead"_a, "deterministic"_a, "allows_tf32"_a,
          "disabled"_a);
  nb::class_<CaptureRequest>(module, "CaptureRequest")
      .def(nb::init<Device, std::vector<bool>>(), "device"_a, "settled"_a);
  nb::class_<Kernel>(module, "Kernel")
      .def_prop_ro("name", &Kernel::name)
      .def_prop_ro("source", &Kernel::source, nb::call_guard<nb::gil_scoped_release>())
      .def_prop_ro("launches", &Kernel::launches, nb::call_guard<nb::gil_scoped_release>());
  nb::class_<PythonProgram>(module, "Program")
      .def("__init__", &construct, "graph"_a, "targets"_a, "options"_a, "capture"_a.none(),
           "objects"_a, "runtime"_a, "trace"_a.none(), "Compiles the graph, which is left empty.")
      .def("run", &PythonProgram::run, "arguments"_a)
      .def("launches", &launches_of)
      .def("segments", &segments_of)
      .def("output_orders", [](const PythonProgram& self) { return self.compiled().output_orders; })
      .def("library_calls",
           [](const PythonProgram& self) { return calls_of(self, CallKind::Library); })
      .def("fallbacks",
           [](const PythonProgram& self) { return calls_of(self, CallKind::Fallback); })
      .def("rewrites", [](const PythonProgram& self) { return self.compiled().rewrites; });
  module.def("lowered_operators", [] { return Registry::instance().operators(); });
  module.def("rewrite_names", &rewrite_names);
}

}  // namespace ferrite
