#include "plan/segments.h"

#include <algorithm>
#include <array>

#include "fuse/live_memory.h"
#include "fuse/step_graph.h"
#include "plan/boundaries.h"
#include "plan/bulky_ends.h"
#include "plan/passed_numbers.h"
#include "runtime/replay_costs.h"
#include "support/text.h"

namespace ferrite {
namespace {

class Judge {
 public:
  Judge(const Program& program, const Graph& graph, const Device& device)
      : program_(program), graph_(graph), device_(device), from_data_(program.symbol_count) {
    for (const Step& step : program.steps) {
      if (step.is_nest() || step.call()->kind == CallKind::Bookkeeping) continue;
      for (const BufferId id : footprint_of(program, step).writes) {
        for (const Binding& binding : program.buffers[id].bindings)
          from_data_[binding.symbol] = true;
      }
    }
  }

  std::optional<Segment::Cut> cut_of(const Step& step) const {
    for (const int origin : step.origins) {
      const Node& node = graph_.nodes[origin];
      if (!node.capture_cut.empty()) return Segment::Cut{node.op, node.capture_cut};
    }
    const std::string reason =
        step.is_nest() ? reason_to_decline_kernel(step) : reason_to_decline_call(step);
    if (reason.empty()) return std::nullopt;
    return cut_for(step, reason);
  }

  Segment::Cut cut_for(const Step& step, const std::string& reason) const {
    return {step.is_nest() ? graph_.nodes[step.origins.back()].op : step.call()->node.op, reason};
  }

 private:
  std::string reason_to_decline_kernel(const Step& step) const {
    if (step.device != device_) return cat("it runs on ", Argument{step.device});
    const bool varies = std::ranges::any_of(symbols_of(program_, step),
                                            [&](int symbol) { return from_data_[symbol]; });
    return varies ? "its sizes or numbers depend on data" : "";
  }

  std::string reason_to_decline_call(const Step& step) const {
    if (const auto* invoke = std::get_if<Invoke>(&step.work)) {
      if (invoke->invocation.control.kind == Control::Kind::Scan) return "the host runs its loop";
      if (!invoke->invocation.is_region()) return "the host waits for its predicate";
      if (!invoke->capture_cut.empty()) return invoke->capture_cut;
    }
    const Node& node = step.call()->node;
    const Footprint footprint = footprint_of(program_, step);
    for (const BufferId id : footprint.writes) {
      const Buffer& buffer = program_.buffers[id];
      if (!buffer.bindings.empty()) return "the host waits for its result";
      if (buffer.storage != id || step.mutates) return "it changes or returns its operand";
    }
    if (footprint.writes.empty()) return "it runs for its effects";
    // Ferrite's operators use host tensors only to choose what they launch.
    const bool may_use_host =
        step.call()->kind == CallKind::Library && node.op.starts_with("ferrite.");
    bool on_device = false;
    for (const BufferId id : united(footprint.reads, footprint.writes)) {
      const std::optional<TensorType>& type = program_.buffers[id].type;
      if (!type) return "it takes or gives something other than a plain tensor";
      on_device |= type->device == device_;
      if (type->device != device_ && !(may_use_host && type->device.is_host())) {
        return cat("it uses a tensor on ", Argument{type->device});
      }
    }
    if (!on_device) return "it runs on the host";
    return reason_to_decline_kernel({.work = step.work, .device = device_});
  }

  const Program& program_;
  const Graph& graph_;
  const Device& device_;
  std::vector<bool> from_data_;  // by symbol
};

using Runs = std::vector<std::vector<int>>;

// Takes all the steps of one kind that can run, the earliest first, then all of the other kind.
Runs alternating_runs(const StepGraph& graph, const std::vector<bool>& captured, bool first_kind) {
  std::array<std::set<int>, 2> ready;
  std::vector<size_t> awaited(captured.size());
  for (const int step : graph.order()) {
    awaited[step] = graph.before(step).size();
    if (awaited[step] == 0) ready[captured[step] ? 1 : 0].insert(step);
  }
  Runs runs;
  for (int kind = first_kind ? 1 : 0; !ready[0].empty() || !ready[1].empty(); kind = 1 - kind) {
    if (!ready[kind].empty()) runs.emplace_back();
    while (!ready[kind].empty()) {
      const int step = ready[kind].extract(ready[kind].begin()).value();
      runs.back().push_back(step);
      for (const int next : graph.after(step)) {
        if (--awaited[next] == 0) ready[captured[next] ? 1 : 0].insert(next);
      }
    }
  }
  return runs;
}

Runs runs_in_order(const std::vector<bool>& captured) {
  Runs runs;
  for (int step = 0; step < captured.size(); ++step) {
    if (step == 0 || captured[step] != captured[step - 1]) runs.emplace_back();
    runs.back().push_back(step);
  }
  return runs;
}

bool fits_in_memory(const Program& program, const Runs& runs, const MemoryBudget& budget) {
  std::vector<LiveMemory::Change> changes;
  for (const std::vector<int>& run : runs) {
    for (const int step : run) {
      changes.push_back({static_cast<int>(changes.size()),
                         buffers_of(footprint_of(program, program.steps[step]))});
    }
  }
  return LiveMemory(program, budget).try_changes(std::move(changes));
}

}  // namespace

double launch_microseconds(const Step& step) {
  if (const auto* invoke = std::get_if<Invoke>(&step.work)) return invoke->launch_microseconds;
  return step.is_nest() ? kPerKernelLaunch : kPerCall;
}

std::optional<Segment::Cut> first_cut(const Program& program, const Graph& graph,
                                      const Device& device) {
  const Judge judge(program, graph, device);
  for (const Step& step : program.steps) {
    if (std::optional<Segment::Cut> cut = judge.cut_of(step)) return cut;
  }
  return std::nullopt;
}

std::vector<Segment> partition(Program& program, const Graph& graph, const Device& device,
                               const TargetInfo& target_info, const MemoryBudget& budget) {
  const bool passes_numbers = pass_numbers_in_memory(program, device, target_info);
  const Judge judge(program, graph, device);
  std::vector<std::optional<Segment::Cut>> cuts;
  std::vector<bool> captured;
  for (const Step& step : program.steps) {
    cuts.push_back(passes_numbers && cuts.empty()
                       ? judge.cut_for(step, "it stores numbers that may be new in every call")
                       : judge.cut_of(step));
    captured.push_back(!cuts.back());
  }
  const StepGraph dependencies(program, StepGraph::Calls::EffectsInOrder);
  // On a tie the device gets work first, and the host's can overlap with it.
  Runs runs = std::ranges::min({alternating_runs(dependencies, captured, true),
                                alternating_runs(dependencies, captured, false)},
                               {}, [&](const Runs& candidate) {
                                 return std::ranges::count_if(
                                     candidate, [&](const auto& run) { return captured[run[0]]; });
                               });
  if (!fits_in_memory(program, runs, budget)) runs = runs_in_order(captured);

  const std::vector<bool> saved = saved_only(program, graph.public_outputs);
  std::vector<int> order;
  for (const std::span<const int> run : runs) {
    order.insert(order.end(), run.begin(), run.end());
    if (!captured[run[0]]) continue;
    const auto [head, tail] = bulky_ends(program, graph.inputs, saved, run);
    for (const std::span<const int> end : {run.first(head), run.last(tail)}) {
      for (const int id : end)
        cuts[id] = judge.cut_for(program.steps[id], "launching it spares a large copy");
    }
  }

  std::vector<Step> steps;
  std::vector<Segment> segments;
  for (const int id : order) {
    const std::optional<Segment::Cut>& cut = cuts[id];
    if (segments.empty() || segments.back().is_captured() == cut.has_value())
      segments.push_back({.begin = static_cast<int>(steps.size())});
    Segment& segment = segments.back();
    if (cut && std::ranges::find(segment.cuts, *cut) == segment.cuts.end())
      segment.cuts.push_back(*cut);
    const Step& step = steps.emplace_back(std::move(program.steps[id]));
    segment.calls_libraries |= !step.is_nest() && step.call()->kind != CallKind::Bookkeeping;
    segment.calls_libraries |= !step.unfused.empty();
    segment.draws |= !step.is_nest() && step.call()->node.may_draw;
    segment.end = static_cast<int>(steps.size());
  }
  program.steps = std::move(steps);
  return segments;
}

}  // namespace ferrite
