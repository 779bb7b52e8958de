#include "compile.h"

#include "lower/lower.h"

namespace ferrite {

Compiled compile(Graph graph, const std::vector<DeviceTarget>& targets, const Options& options,
                 const Tracer& tracer) {
  const auto trace = [&](const char* stage, const auto& form) {
    if (tracer) tracer(stage, cat(form));
  };
  std::vector<Device> devices;
  devices.reserve(targets.size());
  for (const DeviceTarget& target : targets) devices.push_back(target.device);

  Compiled compiled;
  trace("graph", graph);
  compiled.rewrites = rewrite(graph, options);
  trace("rewrite", graph);
  auto [program, reasons] = lower(graph, options, devices);
  compiled.fallback_reasons = std::move(reasons);
  trace("lower", program);
  compiled.refusals = fuse(program);
  trace("fuse", program);
  Plan plan = make_plan(std::move(program));
  trace("plan", plan);
  compiled.executor = std::make_unique<Executor>(std::move(plan), targets, options);
  return compiled;
}

}  // namespace ferrite
