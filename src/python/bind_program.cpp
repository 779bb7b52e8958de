// Compiling a graph, running it, and asking what was done.
#include <nanobind/stl/function.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "export/folded_weights.h"
#include "export/specialize.h"
#include "lower/registry.h"
#include "plan/summary.h"
#include "python/bindings.h"
#include "python/probe.h"
#include "support/error.h"

namespace ferrite {
namespace {

using namespace nb::literals;
using Names = std::vector<std::string>;
using Targets =
    std::vector<std::tuple<Device, std::shared_ptr<Target>,
                           std::optional<std::shared_ptr<attention::fallback::GuardKernels>>>>;

// A compiled graph that runs on Python's objects.
class PythonProgram {
 public:
  PythonProgram(Compiled compiled, nb::list objects, const nb::object& runtime)
      : compiled_(std::make_shared<Compiled>(std::move(compiled))),
        framework_(std::make_shared<PythonFramework>(runtime, std::move(objects))) {}

  const Compiled& compiled() const { return *compiled_; }
  PythonFramework& framework() { return *framework_; }

  std::vector<PythonProgram> subgraphs() const {
    std::vector<PythonProgram> parts;
    for (const Compiled& subgraph : compiled_->subgraphs)
      parts.emplace_back(*this).compiled_ = {compiled_, &subgraph};
    return parts;
  }

  PythonProgram beside(Compiled compiled) const {
    PythonProgram other = *this;
    other.compiled_ = std::make_shared<Compiled>(std::move(compiled));
    other.framework_ = framework_->another();
    return other;
  }

  // Takes the arguments out of the list, so that each is freed after its last use.
  nb::object run(nb::list& arguments, Watcher* watcher = nullptr) {
    std::vector<Object> inputs;
    inputs.reserve(arguments.size());
    for (const nb::handle argument : arguments) inputs.push_back(PythonFramework::hold(argument));
    arguments.clear();
    return framework_->to_python(compiled_->executor->run(*framework_, std::move(inputs), watcher));
  }

 private:
  std::shared_ptr<const Compiled> compiled_;
  std::shared_ptr<PythonFramework> framework_;
};

void construct(PythonProgram* program, const Graph& graph, const Targets& given,
               const Options& options, const std::optional<Device>& capture, nb::list objects,
               const nb::object& runtime, const nb::object& trace) {
  std::vector<DeviceTarget> targets;
  for (const auto& [device, target, guard] : given)
    targets.push_back({device, target, guard.value_or(nullptr)});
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
    // A copy, so that a failure leaves the graph for a reproducer.
    compiled = compile(graph, targets, options, capture, tracer);
  }
  new (program) PythonProgram(std::move(compiled), std::move(objects), runtime);
}

PythonProgram folding_of(const PythonProgram& self) {
  return self.beside(compile_as_calls(self.compiled().folding.graph, self.compiled().targets));
}

nb::tuple stored_folding(const PythonProgram& self) {
  StoredFolding folding = stored_folding_of(self.compiled());
  nb::list packers;
  for (const std::string& bytes : folding.packers)
    packers.append(nb::bytes(bytes.data(), bytes.size()));
  return nb::make_tuple(self.beside(std::move(folding.stored)), packers);
}

// By input: whether a step reads it, or it is returned.
std::vector<bool> read_inputs(const PythonProgram& self) {
  const Executable& executable = self.compiled().executor->executable();
  const std::set<BufferId> unread(executable.entry.released.begin(),
                                  executable.entry.released.end());
  std::vector<bool> is_read;
  is_read.reserve(executable.inputs.size());
  for (const BufferId id : executable.inputs) is_read.push_back(!unread.contains(id));
  return is_read;
}

// By step; null for a call.
std::vector<std::shared_ptr<Kernel>> kernels_of(const PythonProgram& self) {
  const Executor& executor = *self.compiled().executor;
  std::vector<std::shared_ptr<Kernel>> kernels;
  for (const Instruction& instruction : executor.executable().instructions) {
    const auto* call = std::get_if<KernelCall>(&instruction.work);
    if (const auto* fused = std::get_if<FusedCall>(&instruction.work)) call = &fused->kernel;
    const bool is_nest = self.compiled().program.steps[kernels.size()].is_nest();
    kernels.push_back(is_nest ? executor.kernels()[call->kernel] : nullptr);
  }
  return kernels;
}

nb::object watch(PythonProgram& self, nb::list& arguments, const nb::object& callbacks) {
  nb::object outputs;
  Probe::attach(self.compiled(), self.framework(), callbacks,
                [&](Watcher* probe) { outputs = self.run(arguments, probe); });
  return outputs;
}

// The parts that a program describes itself with.
void bind_parts(nb::module_& module) {
  const nb::call_guard<nb::gil_scoped_release> unblocked;
  nb::class_<Choice>(module, "Choice")
      .def_ro("bucket", &Choice::bucket)
      .def_ro("tiling", &Choice::tiling)
      .def_ro("source", &Choice::source);
  nb::class_<Kernel>(module, "Kernel")
      .def_prop_ro("name", &Kernel::name)
      .def_prop_ro("source", &Kernel::source, unblocked)
      .def_prop_ro("launches", &Kernel::launches, unblocked)
      .def("choices", &Kernel::choices, unblocked);
  nb::class_<StepSummary>(module, "Step")
      .def_ro("kind", &StepSummary::kind)
      .def_ro("op", &StepSummary::op)
      .def_ro("device", &StepSummary::device)
      .def_ro("origins", &StepSummary::origins)
      .def_ro("after", &StepSummary::after)
      .def_ro("completes", &StepSummary::completes)
      .def_ro("results", &StepSummary::results);
  using Cut = Segment::Cut;
  nb::class_<Cut>(module, "Cut").def_ro("op", &Cut::op).def_ro("reason", &Cut::reason);
  nb::class_<Segment>(module, "Segment")
      .def_ro("begin", &Segment::begin)
      .def_ro("end", &Segment::end)
      .def_ro("cuts", &Segment::cuts);
  nb::class_<DeclinedFusion>(module, "DeclinedFusion")
      .def_ro("producer", &DeclinedFusion::producer)
      .def_ro("consumer", &DeclinedFusion::consumer)
      .def_ro("reason", &DeclinedFusion::reason);
  nb::class_<Probe>(module, "Probe")
      .def("proceed", &Probe::proceed)
      .def("time", &Probe::time, "device"_a, "job"_a.none() = nb::none())
      .def("is_capturing", &Probe::is_capturing)
      .def("value", &Probe::value, "number"_a)
      .def_prop_ro("symbols", &Probe::symbols);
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
             bool allows_tf32, const Names& disabled, bool freeze, const Names& enabled,
             bool saturates_e4m3) {
            new (options) Options{upcast,        search,
                                  tune_ahead,    deterministic,
                                  allows_tf32,   {disabled.begin(), disabled.end()},
                                  freeze,        {enabled.begin(), enabled.end()},
                                  saturates_e4m3};
          },
          "upcast_to_fp32"_a, "search"_a, "tune_ahead"_a, "deterministic"_a, "allows_tf32"_a,
          "disabled"_a, "freeze"_a, "enabled"_a, "saturates_e4m3"_a);
  bind_parts(module);
  using Self = const PythonProgram&;
  nb::class_<PythonProgram>(module, "Program")
      .def("__init__", &construct, "graph"_a, "targets"_a, "options"_a, "capture"_a.none(),
           "objects"_a, "runtime"_a, "trace"_a.none())
      .def(
          "run", [](PythonProgram& self, nb::list& arguments) { return self.run(arguments); },
          "arguments"_a)
      .def("watch", &watch, "arguments"_a, "callbacks"_a)
      .def("build_ahead",
           [](PythonProgram& self) { build_ahead(self.compiled(), self.framework()); })
      .def(
          "to_bytes",
          [](Self self) {
            const std::string bytes = to_bytes(self.compiled().executor->snapshot());
            return nb::bytes(bytes.data(), bytes.size());
          },
          "The executable, with the kernels and choices that its runs have needed.")
      .def(
          "add_to",
          [](PythonProgram& self, package::Manifest& manifest,
             const std::map<int, int64_t>& example, const std::vector<Expr>& conditions,
             const std::vector<std::pair<int, nb::bytes>>& arguments, const IsFindable& is_findable,
             const std::string& nvrtc) {
            Sources sources;
            for (const auto& [tensor, packer] : arguments)
              sources.emplace_back(tensor, std::string(packer.c_str(), packer.size()));
            add_specialization(manifest, self.compiled(), self.framework(), example, conditions,
                               sources, is_findable, nvrtc);
          },
          "manifest"_a, "example"_a, "conditions"_a, "arguments"_a, "is_findable"_a, "nvrtc"_a = "")
      .def("frozen_inputs", [](Self self) { return self.compiled().folding.parameters; })
      .def("folding", &folding_of)
      .def("stored_folding", &stored_folding)
      .def("read_inputs", &read_inputs)
      .def("failed_at", [](Self self) { return self.compiled().executor->failed_at(); })
      .def_prop_ro("graph", [](Self self) -> const Graph& { return self.compiled().graph; })
      .def("steps",
           [](Self self) { return summarize(self.compiled().program, self.compiled().graph); })
      .def("subgraphs", &PythonProgram::subgraphs)
      .def("kernels", &kernels_of)
      .def("segments", [](Self self) { return self.compiled().executor->executable().segments; })
      .def("declined_fusions", [](Self self) { return self.compiled().declined_fusions; })
      .def("fallback_reasons", [](Self self) { return self.compiled().fallback_reasons; })
      .def("rewrites", [](Self self) { return self.compiled().rewrites; })
      .def("output_orders", [](Self self) { return self.compiled().graph.output_orders; })
      .def("seconds", [](Self self) { return self.compiled().seconds; })
      .def("kernel_devices",
           [](Self self) {
             std::vector<Device> devices;
             for (const Step& step : self.compiled().program.steps) {
               if (step.is_nest() && std::ranges::count(devices, step.device) == 0)
                 devices.push_back(step.device);
             }
             return devices;
           })
      .def("devices",
           [](Self self) {
             std::vector<Device> devices;
             for (const DeviceTarget& target : self.compiled().targets)
               devices.push_back(target.device);
             return devices;
           })
      .def(
          "bytes_moved",
          [](Self self, int step, const std::vector<int64_t>& symbols) {
            const Program& program = self.compiled().program;
            FERRITE_ASSERT(symbols.size() == program.symbol_count);
            return bytes_moved(program, program.steps.at(step), symbols);
          },
          "step"_a, "symbols"_a);
  module.def("lowered_operators", [] { return Registry::instance().operators(); });
  module.def("dtype_names", [] {
    Names names;
    for (const DTypeInfo& info : kDTypes) names.emplace_back(info.torch_name);
    return names;
  });
  module.def("memory_format_names",
             [] { return Names(kMemoryFormatNames.begin(), kMemoryFormatNames.end()); });
  module.def("rewrite_names", &Rewrites::names);
}

}  // namespace ferrite
