#pragma once

#include "fuse/fuse.h"
#include "rewrite/rewrite.h"
#include "run/executor.h"

namespace ferrite {

struct Compiled {
  std::unique_ptr<Executor> executor;
  Graph graph;  // as rewritten: an origin is one of its nodes
  std::vector<DeviceTarget> targets;
  std::vector<std::pair<std::string, double>> seconds;  // by stage
  RewriteCounts rewrites;
  std::vector<std::string> fallback_reasons;  // by origin
  std::vector<Refusal> refusals;
};

// Receives each intermediate form as text.
using Tracer = std::function<void(const std::string& stage, const std::string& text)>;

// From a graph to something that runs it. Kernels are scheduled and built when they first run.
Compiled compile(Graph graph, const std::vector<DeviceTarget>& targets, const Options& options,
                 const std::optional<CaptureRequest>& capture, const Tracer& tracer = nullptr);

}  // namespace ferrite
