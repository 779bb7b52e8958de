#include "compile.h"

#include <algorithm>
#include <chrono>

#include "autotune/autotuner.h"
#include "autotune/jit_kernel.h"
#include "fuse/attention_arrangement.h"
#include "fuse/attention_gradients.h"
#include "fuse/attention_kernels.h"
#include "fuse/epilogues.h"
#include "fuse/few_rows.h"
#include "fuse/inline.h"
#include "fuse/matmul_kernels.h"
#include "fuse/norm_prologues.h"
#include "fuse/row_totals.h"
#include "fuse/shared_launch.h"
#include "lower/lower.h"
#include "lower/registry.h"
#include "plan/batches.h"
#include "plan/boundaries.h"
#include "plan/output_aliases.h"
#include "support/interrupt.h"

namespace ferrite {
namespace {

std::optional<std::string> reason_to_decline(const Target* target, const LoopNest& nest,
                                             bool is_enabled) {
  if (target == nullptr) return std::nullopt;
  if (auto reason = target->reason_to_decline(nest)) return reason;
  return is_enabled ? std::nullopt : target->reason_to_avoid(nest);
}

// Puts a question to a device's target. A device that has none answers false, or zero.
template <typename Answer, typename... Arguments>
auto asking(const std::vector<DeviceTarget>& targets,
            Answer (Target::*question)(Arguments...) const) {
  return [&targets, question](const Device& device, Arguments... arguments) {
    const auto target = find_target(targets, device);
    return target ? ((*target).*question)(arguments...) : Answer{};
  };
}

TargetInfo target_info_for(const std::vector<DeviceTarget>& targets, const Options& options,
                           const Rewrites& rewrites) {
  const auto tile_target = [&targets](const Device& device) {
    const auto target = find_target(targets, device);
    return target && target->is_tiled() ? target : nullptr;
  };
  return {.options = options,
          .is_lowered =
              [&](const Node& node) {
                return Registry::instance().usually_lowers(node.op) &&
                       options.allows(node.short_name());
              },
          .has_tensor_cores =
              [&](const Device& device) {
                const auto target = find_target(targets, device);
                return target && target->gemm_library() != nullptr;
              },
          .most_generated_rows = asking(targets, &Target::most_generated_rows),
          .shares_launches = asking(targets, &Target::shares_launches),
          .stages_activations = asking(targets, &Target::stages_activations),
          .batches_launches = asking(targets, &Target::batches_launches),
          .generates_attention = asking(targets, &Target::generates_attention),
          .beats_fused_attention = asking(targets, &Target::beats_fused_attention),
          .tiles_attention =
              [&](const Device& device, const AttentionProblem& problem) {
                const auto target = find_target(targets, device);
                return target && target->tiles_attention(
                                     problem, options.enabled.contains("attention_kernel"));
              },
          .streams_factors = asking(targets, &Target::streams_factors),
          .is_tiled = [=](const Device& device) { return tile_target(device) != nullptr; },
          .generates_matmuls =
              [&](const Device& device) {
                const auto target = find_target(targets, device);
                return target && target->generates_matmuls(options);
              },
          .eligibility_of =
              [&](const Device& device, const LoopNest& nest) {
                const auto target = find_target(targets, device);
                Eligibility found =
                    target->eligibility_of(nest, options.enabled.contains("matmul_kernel"));
                found.is_timed = options.may_time() &&
                                 (options.search == Search::Wide || target->is_on_its_chip());
                return found;
              },
          .takes =
              [&](const Device& device, const LoopNest& nest) {
                return !reason_to_decline(find_target(targets, device).get(), nest, false);
              },
          .may_stagger = rewrites.allows("direct_matmul") && rewrites.allows("staggered_matmul")};
}

// Kernels are scheduled, built and tuned as the executor meets their buckets.
std::unique_ptr<Executor> make_executor(Plan& plan, const std::vector<DeviceTarget>& targets,
                                        const Options& options,
                                        const std::vector<Compiled>& subgraphs) {
  std::vector<std::shared_ptr<Executor>> nested;
  for (const Compiled& subgraph : subgraphs) {
    nested.push_back(subgraph.executor);
    plan.executable.subgraphs.push_back(subgraph.executor->executable());
  }
  std::vector<std::shared_ptr<Kernel>> kernels;
  for (const KernelCode& code : plan.executable.kernels) {
    check_interrupt();
    kernels.push_back(jit_kernel(code.name, plan.nests[kernels.size()],
                                 find_target(targets, code.device), options,
                                 plan.batches[kernels.size()]));
  }
  std::vector<DeviceRuntime> devices;
  devices.reserve(targets.size());
  for (const auto& [device, target, guard] : targets)
    devices.push_back({device, target, std::make_shared<Autotuner>(target), guard});
  return std::make_unique<Executor>(std::move(plan.executable), std::move(devices),
                                    std::move(kernels), std::move(nested));
}

// A subgraph has no segments of its own: it is captured whole, with the steps around it, or not at
// all.
std::vector<Compiled> compile_subgraphs(const Graph& graph,
                                        const std::vector<DeviceTarget>& targets,
                                        const Options& options, const Tracer& tracer) {
  std::vector<Compiled> compiled;
  compiled.reserve(graph.subgraphs.size());
  for (const Graph& subgraph : graph.subgraphs) {
    const Tracer prefixed = [&](const std::string& stage, const std::string& text) {
      tracer(cat("subgraph", compiled.size(), "-", stage), text);
    };
    compiled.push_back(
        compile(subgraph, targets, options, std::nullopt, tracer ? prefixed : nullptr));
  }
  return compiled;
}

// Tells each Invoke step what its subgraph's steps do.
void describe_invokes(Program& program, std::vector<Compiled>& subgraphs,
                      const std::optional<Device>& capture) {
  if (capture) {
    for (Compiled& subgraph : subgraphs)
      describe_invokes(subgraph.program, subgraph.subgraphs, capture);
  }
  for (Step& step : program.steps) {
    auto* const invoke = std::get_if<Invoke>(&step.work);
    if (invoke == nullptr || !invoke->invocation.is_region()) continue;
    const Compiled& body = subgraphs[invoke->invocation.subgraphs[0]];
    // A fallback may keep an operand, or return a view of it.
    const bool has_fallbacks = std::ranges::any_of(body.program.steps, [](const Step& inner) {
      return !inner.is_nest() && inner.call()->kind == CallKind::Fallback;
    });
    if (!has_fallbacks) invoke->kind = CallKind::Library;
    if (!capture) continue;
    if (const auto cut = first_cut(body.program, body.graph, *capture))
      invoke->capture_cut = cat("its subgraph has ", cut->op, ": ", cut->reason);
    for (const Step& inner : body.program.steps)
      invoke->launch_microseconds += launch_microseconds(inner);
  }
}

}  // namespace

Compiled compile(Graph graph, const std::vector<DeviceTarget>& targets, const Options& options,
                 const std::optional<Device>& capture, const Tracer& tracer) {
  using Clock = std::chrono::steady_clock;
  Compiled compiled;
  if (options.folds()) freeze_region_inputs(graph);
  compiled.subgraphs = compile_subgraphs(graph, targets, options, tracer);
  for (int index = 0; index < compiled.subgraphs.size(); ++index)
    hoist_folding(graph, index, compiled.subgraphs[index].graph, compiled.subgraphs[index].folding);
  Clock::time_point start = Clock::now();
  const auto trace = [&](const char* stage, const auto& form) {
    compiled.seconds.emplace_back(stage,
                                  std::chrono::duration<double>(Clock::now() - start).count());
    check_interrupt();
    if (tracer) tracer(stage, cat(form));
    start = Clock::now();
  };
  std::vector<Device> devices;
  devices.reserve(targets.size());
  for (const DeviceTarget& target : targets) devices.push_back(target.device);

  trace("graph", graph);
  Rewrites rewrites(options);
  const TargetInfo target_info = target_info_for(targets, options, rewrites);
  rewrite(graph, target_info, rewrites);
  if (options.folds())
    rewrites.apply("constant_folding", [&] { return fold_constants(graph, compiled.folding); });
  trace("rewrite", graph);
  if (!compiled.folding.parameters.empty()) trace("folding", compiled.folding.graph);
  Lowered lowered = lower(graph, options, devices, [&](const Step& step) {
    const std::string_view name = graph.nodes[step.origins.back()].short_name();
    return reason_to_decline(find_target(targets, step.device).get(), step.nest(),
                             options.enabled.contains(name));
  });
  Program& program = lowered.program;
  compiled.fallback_reasons = std::move(lowered.reasons);
  describe_invokes(program, compiled.subgraphs, capture);
  trace("lower", program);
  rewrites.apply("attention_kernel",
                 [&] { return generate_attention(program, graph, target_info); });
  rewrites.apply("attention_gradient",
                 [&] { return generate_attention_gradients(program, graph, target_info); });
  const MemoryBudget budget = budget_of(program, graph.inputs);
  inline_maps(program, budget);
  arrange_attention(program, target_info);
  rewrites.apply("few_row_matmul", [&] { return generate_few_row_matmuls(program, target_info); });
  rewrites.apply("row_total", [&] { return reduce_by_rows(program); });
  compiled.declined_fusions = fuse(program, budget);
  rewrites.apply("shared_launch", [&] { return share_matmul_launches(program, target_info); });
  rewrites.apply("norm_prologue", [&] { return attach_norm_prologues(program, target_info); });
  rewrites.apply("attention_epilogue",
                 [&] { return attach_attention_epilogues(program, target_info); });
  rewrites.apply("matmul_kernel", [&] { return generate_matmuls(program, target_info, rewrites); });
  rewrites.apply("matmul_epilogue", [&] { return attach_epilogues(program, options); });
  detach_unfusable(program);
  rewrites.apply("batched_launch", [&] { return batch_launches(program, target_info, budget); });
  fuse_horizontally(program, budget);
  trace("fuse", program);
  std::vector<Segment> segments;
  if (capture) segments = partition(program, graph, *capture, target_info, budget);
  Plan plan = make_plan(std::move(program), target_info, budget, rewrites, std::move(segments));
  if (capture) find_boundaries(plan, graph, *capture);
  find_output_aliases(plan.executable, graph.public_outputs);
  trace("plan", plan);
  compiled.executor = make_executor(plan, targets, options, compiled.subgraphs);
  compiled.rewrites = rewrites.counts();
  compiled.program = std::move(plan.program);
  compiled.graph = std::move(graph);
  compiled.targets = targets;
  return compiled;
}

Compiled compile_as_calls(Graph graph, const std::vector<DeviceTarget>& targets) {
  const std::vector<std::string> names = Rewrites::names();
  const Options options{.search = Search::None, .disabled = {names.begin(), names.end()}};
  Rewrites rewrites(options);
  Program program = lower(graph, options, {}, nullptr).program;
  const MemoryBudget budget = budget_of(program, graph.inputs);
  Plan plan = make_plan(std::move(program), {options}, budget, rewrites, {});
  for (BufferInfo& buffer : plan.executable.buffers) buffer.checks_layout = buffer.type.has_value();
  Compiled compiled;
  compiled.executor = make_executor(plan, targets, options, {});
  compiled.program = std::move(plan.program);
  compiled.graph = std::move(graph);
  compiled.targets = targets;
  return compiled;
}

void build_ahead(const Compiled& compiled, Framework& framework) {
  for (const Compiled& subgraph : compiled.subgraphs) build_ahead(subgraph, framework);
  const std::optional<std::vector<int64_t>> symbols = compiled.executor->static_symbols();
  if (!symbols) return;
  for (const auto& [device, target, guard] : compiled.targets)
    build_into_cache(compiled.executor->upcoming(device, *symbols), framework.host(device));
}

}  // namespace ferrite
