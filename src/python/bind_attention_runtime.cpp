// Attention's library kernels and guard, for calls outside a compiled graph.
#include <nanobind/stl/function.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "autotune/autotuner.h"
#include "ir/attention.h"
#include "python/bindings.h"
#include "python/python_framework.h"
#include "runtime/attention/dense.h"
#include "runtime/attention/guarded.h"
#include "runtime/attention/saturated_rows.h"
#include "runtime/attention/scoring.h"
#include "support/error.h"
#include "targets/cuda/attention_guard.h"

namespace ferrite {
namespace {

using attention::fallback::GuardKernels;

// One device's. It never times its kernels.
class EagerAttention {
 public:
  EagerAttention(Device device, std::shared_ptr<Target> target, std::shared_ptr<GuardKernels> guard,
                 const nb::object& runtime)
      : framework_(runtime), runtime_{std::move(device), std::move(target), {}, std::move(guard)} {}

  void prepare_guard(bool is_backward, bool is_double) {
    runtime_.attention_guard->prepare(is_backward, is_double, framework_.host(runtime_.device));
  }

  // The arguments refer to `tensors` by position.
  nb::object run(std::string op, std::vector<std::string> names, const nb::list& given,
                 const nb::list& tensors) {
    const std::optional<Attention> attention = attention_of(
        {.op = std::move(op), .arguments = to_arguments(given), .names = std::move(names)});
    FERRITE_ASSERT(attention.has_value());
    Environment environment(framework_);
    const sdpa::Arguments arguments{[&](ValueId id) { return tensor_of(tensors[id]); }, {}};
    return list_of(sdpa::run_guarded(*attention, arguments, chooser_, context(environment)));
  }

  // The tuples are ferrite._attention.problem's `Problem` and `Saved`.
  nb::object forward(const nb::tuple& given, bool bias_gradient, bool may_use_cudnn) {
    const sdpa::Problem problem = problem_of(given);
    const sdpa::Policy policy{true, bias_gradient, may_use_cudnn && has_round_lengths(problem)};
    Environment environment(framework_);
    const sdpa::Saved saved =
        saved_of(run_forward(problem, policy, true, chooser_, context(environment)));
    return list_of({saved.result, saved.logsumexp, saved.device_state, saved.host_state});
  }

  nb::object backward(const nb::tuple& given, const nb::tuple& kept, nb::handle gradient,
                      bool bias_gradient) {
    const sdpa::Problem problem = problem_of(given);
    const sdpa::Saved saved{tensor_of(kept[0]), tensor_of(kept[1]), tensor_of(kept[2]),
                            tensor_of(kept[3])};
    Environment environment(framework_);
    return list_of(
        sdpa::summed_to_bias(run_backward(problem, saved, tensor_of(gradient),
                                          bias_gradient && problem.bias, context(environment)),
                             problem.bias));
  }

 private:
  sdpa::Context context(Environment& environment) { return {environment, runtime_, choices_}; }

  LiveTensor tensor_of(nb::handle tensor) {
    return {framework_, PythonFramework::hold(tensor), runtime_.device};
  }

  sdpa::Problem problem_of(const nb::tuple& given) {
    using Bound = std::optional<int64_t>;
    return {tensor_of(given[0]),       tensor_of(given[1]),        tensor_of(given[2]),
            tensor_of(given[3]),       nb::cast<double>(given[4]), nb::cast<double>(given[5]),
            nb::cast<Bound>(given[6]), nb::cast<Bound>(given[7])};
  }

  nb::object list_of(const std::vector<LiveTensor>& tensors) const {
    return framework_.to_python(Operand::List(tensors.begin(), tensors.end()));
  }

  PythonFramework framework_;
  DeviceRuntime runtime_;
  Choices choices_;
  sdpa::Chooser chooser_;
};

// The name of the autotuner's choice among Python's functions: see Tuner::choose.
std::optional<std::string> choose_fastest(
    const Device& device, std::shared_ptr<Target> target, const nb::object& runtime,
    const std::string& key,
    const std::vector<std::pair<std::string, std::function<void()>>>& given) {
  std::vector<Candidate> candidates;
  candidates.reserve(given.size());
  for (const auto& [name, launch] : given) candidates.push_back({name, launch});
  PythonFramework framework(runtime);
  Environment environment(framework);
  const std::optional<int> chosen =
      Autotuner(std::move(target))
          .choose(key, candidates, {.launches = 3}, environment.stream(device),
                  environment.host(device));
  return chosen ? std::optional(candidates[*chosen].name) : std::nullopt;
}

}  // namespace

void bind_attention_runtime(nb::module_& module) {
  using namespace nb::literals;
  using attention::fallback::Step;
  module.attr("NO_WEIGHT") = attention::fallback::kNoWeight;
  module.attr("ATTENTION_KERNELS") = sdpa::kKernelCount;
  nb::enum_<Step::Source>(module, "StepSource")
      .value("NUMBER", Step::Source::Number)
      .value("TENSOR", Step::Source::Tensor)
      .value("FUTURE", Step::Source::Future);
  nb::enum_<sdpa::Answer>(module, "Answer")
      .value("NO", sdpa::Answer::No)
      .value("YES", sdpa::Answer::Yes)
      .value("ON_ITS_WAY", sdpa::Answer::OnItsWay);
  const nb::class_<GuardKernels> guard(module, "AttentionGuard");
  module.def(
      "attention_guard",
      [](std::shared_ptr<Target> target) { return make_attention_guard(std::move(target)); },
      "target"_a);
  module.def("choose_fastest", &choose_fastest, "device"_a, "target"_a, "runtime"_a, "key"_a,
             "candidates"_a);
  nb::class_<EagerAttention>(module, "EagerAttention")
      .def(nb::init<Device, std::shared_ptr<Target>, std::shared_ptr<GuardKernels>,
                    const nb::object&>(),
           "device"_a, "target"_a.none(), "guard"_a.none(), "runtime"_a)
      .def("prepare_guard", &EagerAttention::prepare_guard, "is_backward"_a, "is_double"_a)
      .def("run", &EagerAttention::run, "op"_a, "names"_a, "arguments"_a, "tensors"_a)
      .def("forward", &EagerAttention::forward, "problem"_a, "bias_gradient"_a, "may_use_cudnn"_a)
      .def("backward", &EagerAttention::backward, "problem"_a, "saved"_a, "gradient"_a,
           "bias_gradient"_a);
}

}  // namespace ferrite
