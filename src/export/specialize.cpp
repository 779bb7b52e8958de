#include "export/specialize.h"

#include <algorithm>

#include "autotune/jit_kernel.h"
#include "export/ptx.h"
#include "runtime/package/platform.h"
#include "runtime/parts.h"
#include "support/error.h"
#include "torch/libtorch.h"

namespace ferrite {
namespace {

void add_once(std::vector<std::string>& names, const std::string& name) {
  const auto place = std::ranges::lower_bound(names, name);
  if (place == names.end() || *place != name) names.insert(place, name);
}

// Another process finds an operator by its name, and has none of this one's objects.
void make_portable(ExternCall& call, const IsFindable& is_findable, package::Manifest& manifest) {
  if (!is_findable(call.op.name))
    throw UserError(
        cat("cannot export a program that calls ", call.op.name, ", which runs Python"));
  for_each_leaf(call.arguments, [&](const Argument& argument) {
    if (argument.as<Argument::Constant>() == nullptr) return;
    throw UserError(cat("cannot export a program that passes one of Python's objects, such as a ",
                        "complex number or a generator, to ", call.op.name));
  });
  call.op.callee = -1;
  add_once(manifest.operators, call.op.name);
  if (needs_python(call)) add_once(manifest.python_operators, call.op.name);
}

std::string stored_bytes(Executable executable, const IsFindable& is_findable,
                         package::Manifest& manifest) {
  const auto note_library = [&](const Instruction& instruction) {
    manifest.calls_libraries |= std::holds_alternative<MatmulCall>(instruction.work) ||
                                std::holds_alternative<Attention>(instruction.work);
  };
  for_each_part(executable,
                {.instruction = note_library,
                 .call = [&](ExternCall& call) { make_portable(call, is_findable, manifest); },
                 .source = [](KernelSource& source) { source.text.clear(); }});
  return to_bytes(executable);
}

// A launch of each of the device's kernels, whichever way branches and candidates are chosen.
void collect_launches(const Compiled& compiled, const Device& device,
                      std::map<int, int64_t> example, std::vector<PartialLaunch>& launches) {
  const Executable& executable = compiled.executor->executable();
  for (const auto& [symbol, value] : executable.fixed_symbols) example[symbol] = value;
  const auto add = [&](const KernelCall& call) {
    if (executable.kernels[call.kernel].device != device) return;
    launches.push_back({compiled.executor->kernels()[call.kernel].get(), {}});
    for (const int symbol : call.symbols) {
      launches.back().symbols.push_back(example.contains(symbol) ? std::optional(example[symbol])
                                                                 : std::nullopt);
    }
  };
  std::function<void(const Instruction&)> visit = [&](const Instruction& instruction) {
    if (const auto* call = std::get_if<KernelCall>(&instruction.work)) add(*call);
    const auto* matmul = std::get_if<MatmulCall>(&instruction.work);
    if (matmul != nullptr && matmul->epilogue) add(matmul->epilogue->kernel);
    const auto* fused = std::get_if<FusedCall>(&instruction.work);
    if (fused == nullptr) return;
    std::ranges::for_each(fused->unfused, visit);
    // A kernel that needs its guards is kept only for the sizes at which it was run.
    if (fused->eligibility.needs_guards) return;
    add(fused->kernel);
    std::ranges::for_each(fused->sequels, add);
  };
  std::ranges::for_each(executable.instructions, visit);
  for (const Compiled& subgraph : compiled.subgraphs)
    collect_launches(subgraph, device, {}, launches);
}

}  // namespace

void add_specialization(package::Manifest& manifest, const Compiled& compiled, Framework& framework,
                        const std::map<int, int64_t>& example, std::vector<Expr> conditions,
                        const Sources& sources, const IsFindable& is_findable,
                        const std::string& nvrtc) {
  // So that a refusal precedes the builds.
  stored_bytes(compiled.executor->snapshot(), is_findable, manifest);
  package::Specialization made{{}, std::move(conditions), {}, {}};
  for (const auto& [tensor, packer] : sources) {
    package::Source& source = made.arguments.emplace_back(package::Source{tensor});
    if (packer.empty()) continue;
    std::vector<std::string>& known = manifest.packers;
    source.packer = static_cast<int>(std::ranges::find(known, packer) - known.begin());
    if (source.packer == known.size()) known.push_back(packer);
  }
  for (const auto& [device, target, guard] : compiled.targets) {
    Host& host = framework.host(device);
    std::vector<PartialLaunch> launches;
    collect_launches(compiled, device, example, launches);
    complete_kernels(launches, framework.stream(device), host);
    if (guard) {
      for (const bool is_double : {false, true}) guard->prepare(false, is_double, host);
    }
    made.platforms.push_back({device, target->compute_capability() > 0
                                          ? package::architectures_of(*target).front()
                                          : target->chip().name});
  }
  Executable executable = compiled.executor->snapshot();
  for (size_t i = 0; i < compiled.targets.size() && !nvrtc.empty(); ++i) {
    const auto& [device, target, guard] = compiled.targets[i];
    const int capability = target->compute_capability();
    if (capability == 0) continue;
    replace_cubins_by_ptx(executable, device, nvrtc, capability, framework.host(device));
    made.platforms[i].architecture = package::ptx_architecture(capability);
  }
  made.executable = stored_bytes(std::move(executable), is_findable, manifest);
  manifest.specializations.push_back(std::move(made));
}

}  // namespace ferrite
