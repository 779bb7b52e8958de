#include "plan/summary.h"

#include <algorithm>
#include <map>
#include <set>

#include "support/text.h"
#include "sym/substitute.h"

namespace ferrite {
namespace {

const char* kind_of(const Step& step) {
  if (step.is_nest()) return "kernel";
  if (std::holds_alternative<Invoke>(step.work)) return "subgraph";
  if (step.call()->kind == CallKind::Bookkeeping) return "bookkeeping";
  return step.call()->kind == CallKind::Library ? "library" : "fallback";
}

StepSummary outline(const Program& program, const Step& step, const Footprint& footprint) {
  StepSummary summary{kind_of(step),
                      step.is_nest() ? "" : step.call()->node.op,
                      step.device,
                      step.origins,
                      {},
                      {},
                      {}};
  for (const BufferId id : united(footprint.reads, footprint.writes)) {
    const std::optional<TensorType>& type = program.buffers[id].type;
    if (type && !step.is_nest() && summary.device.is_host()) summary.device = type->device;
    if (type && std::ranges::binary_search(footprint.writes, id)) {
      summary.results.push_back(cat(name_of(type->dtype), "[", join(type->sizes), "]"));
    }
  }
  return summary;
}

int64_t bytes_moved(const Program& program, const LoopNest& nest,
                    std::span<const int64_t> symbols) {
  const int64_t points = evaluate(product(nest.extents), symbols);
  std::map<std::pair<BufferId, bool>, std::set<std::string>> accesses;
  for (const Op& op : nest.body) {
    if (op.accesses_memory()) accesses[{op.ref, op.writes()}].insert(join(op.index));
  }
  int64_t bytes = 0;
  for (const auto& [access, offsets] : accesses) {
    const TensorType& type = program.type_of(access.first);
    int64_t held = 1;
    for (int dim = 0; dim < type.rank(); ++dim) {
      if (type.strides[dim] != 0) held *= evaluate(type.sizes[dim], symbols);
    }
    bytes += std::min(held, points * std::ssize(offsets)) * byte_size(type.dtype);
  }
  return bytes;
}

}  // namespace

std::vector<StepSummary> summarize(const Program& program, const Graph& graph) {
  std::vector<StepSummary> summaries;
  std::map<BufferId, int> writers;
  std::map<ValueId, int> finishers;  // a lowering may fill its result in several steps
  for (int index = 0; index < program.steps.size(); ++index) {
    const Step& step = program.steps[index];
    const Footprint footprint = footprint_of(program, step);
    StepSummary& summary = summaries.emplace_back(outline(program, step, footprint));
    for (const BufferId id : footprint.reads) {
      if (writers.contains(id)) summary.after = united(summary.after, {writers[id]});
    }
    for (const BufferId id : footprint.writes) writers[id] = index;
    for (const int origin : step.origins) {
      for (const ValueId id : graph.nodes[origin].results) {
        if (id != kNoValue &&
            std::ranges::binary_search(footprint.writes, program.values[id].buffer))
          finishers[id] = index;
      }
    }
  }
  for (const auto& [id, index] : finishers) summaries[index].completes.push_back(id);
  return summaries;
}

int64_t bytes_moved(const Program& program, const Step& step, std::span<const int64_t> symbols) {
  if (!step.is_nest()) return 0;
  int64_t bytes = 0;
  for (const LoopNest* nest : step.nests()) bytes += bytes_moved(program, *nest, symbols);
  return bytes;
}

}  // namespace ferrite
