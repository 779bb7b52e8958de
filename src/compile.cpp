#include "compile.h"

#include "lower/lower.h"
#include "plan/boundaries.h"

namespace ferrite {

Compiled compile(Graph graph, const std::vector<DeviceTarget>& targets, const Options& options,
                 const std::optional<CaptureRequest>& capture, const Tracer& tracer) {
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
  std::vector<Segment> segments;
  if (capture) segments = partition(program, graph, capture->device);
  Plan plan = make_plan(std::move(program), std::move(segments));
  if (capture) find_boundaries(plan, *capture);
  trace("plan", plan);
  compiled.executor = std::make_unique<Executor>(std::move(plan), targets, options);
  return compiled;
}

}  // namespace ferrite
