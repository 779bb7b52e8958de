#include "ir/program.h"

#include <algorithm>

#include "support/error.h"

namespace ferrite {
namespace {

void sort_unique(std::vector<int>& ids) {
  std::sort(ids.begin(), ids.end());
  ids.erase(std::unique(ids.begin(), ids.end()), ids.end());
}

void note_symbols(const Expr& expr, std::vector<int>& ids) {
  if (!expr.mentions().symbols) return;
  for_each_atom(expr, [&](const AtomNode& atom) {
    if (atom.kind == AtomKind::Symbol && std::find(ids.begin(), ids.end(), atom.id) == ids.end()) {
      ids.push_back(atom.id);
    }
  });
}

void note_symbols(const TensorType& type, std::vector<int>& ids) {
  for (const Expr& size : type.sizes) note_symbols(size, ids);
  for (const Expr& stride : type.strides) note_symbols(stride, ids);
  note_symbols(type.offset, ids);
}

void note_symbols(const LoopNest& nest, std::vector<int>& ids) {
  for (const Expr& extent : nest.extents) note_symbols(extent, ids);
  for (const Op& op : nest.body) {
    for (const Expr& expr : op.index) note_symbols(expr, ids);
  }
}

bool must_run(const Program& program, const Call& call) {
  const Node& node = call.node;
  return node.has_effects || std::any_of(node.results.begin(), node.results.end(), [&](ValueId id) {
           return id != kNoValue && !program.buffers[program.values[id].buffer].bindings.empty();
         });
}

// An AtomicAdd that hands out slots is needed by the stores that use them.
LoopNest with_live_stores(const LoopNest& nest, const std::vector<bool>& live) {
  std::vector<OpId> stores = writes_of(nest.body);
  if (std::erase_if(stores, [&](OpId id) { return !live[nest.body[id].ref]; }) == 0) return nest;
  LoopNest result{nest.extents, nest.outer_rank, {}};
  Copier copier(nest.body, nest.axes());
  for (const OpId store : stores) copier.copy(store, result.body);
  return result;
}

std::vector<bool> kept_buffers(const Program& program) {
  std::vector<bool> kept;
  kept.reserve(program.buffers.size());
  for (const Buffer& buffer : program.buffers) kept.push_back(buffer.kept);
  return kept;
}

}  // namespace

std::vector<const LoopNest*> Step::nests() const {
  std::vector<const LoopNest*> parts;
  if (is_nest()) parts.push_back(&nest());
  for (const LoopNest& sequel : sequels) parts.push_back(&sequel);
  for (const LoopNest& member : batch) parts.push_back(&member);
  const TypedCall* const call = typed();
  if (call != nullptr && call->prologue) parts.push_back(&*call->prologue);
  if (call != nullptr && call->epilogue) parts.push_back(&*call->epilogue);
  return parts;
}

const TensorType& Program::type_of(BufferId buffer) const {
  const std::optional<TensorType>& type = buffers[buffer].type;
  FERRITE_ASSERT(type.has_value());
  return *type;
}

Footprint footprint_of(const Program& program, const Step& step) {
  Footprint footprint;
  if (!step.is_nest()) {
    const Node& node = step.call()->node;
    for (const ValueId id : references_in(node.arguments)) {
      footprint.reads.push_back(program.values[id].buffer);
    }
    for (const auto* written : {&node.results, &node.mutated}) {
      for (const ValueId id : *written) {
        if (id != kNoValue) footprint.writes.push_back(program.values[id].buffer);
      }
    }
  }
  // What passes between a typed call and its prologue or epilogue is in no buffer.
  std::vector<BufferId> internal;
  const TypedCall* const typed = step.typed();
  if (typed != nullptr && typed->epilogue) internal = footprint.writes;
  for (const LoopNest* nest : step.nests()) {
    const bool is_prologue = typed != nullptr && typed->prologue && nest == &*typed->prologue;
    for (const Op& op : nest->body) {
      const bool reads = op.kind == OpKind::Load || op.kind == OpKind::Read || op.is_atomic();
      if (reads) footprint.reads.push_back(op.ref);
      if (op.writes()) (is_prologue ? internal : footprint.writes).push_back(op.ref);
    }
  }
  for (const BufferId id : internal) {
    std::erase(footprint.reads, id);
    std::erase(footprint.writes, id);
  }
  // Nor does the step wait for what its nest hands to its sequels.
  if (!step.sequels.empty()) {
    for (const BufferId id : footprint.writes) std::erase(footprint.reads, id);
  }
  sort_unique(footprint.reads);
  sort_unique(footprint.writes);
  return footprint;
}

std::vector<int> symbols_of(const LoopNest& nest) {
  std::vector<int> ids;
  note_symbols(nest, ids);
  return ids;
}

std::vector<int> symbols_of(const Program& program, const Step& step) {
  std::vector<int> ids;
  for (const LoopNest* nest : step.nests()) note_symbols(*nest, ids);
  if (!step.is_nest()) {
    for_each_leaf(step.call()->node.arguments, [&](const Argument& leaf) {
      if (const auto* size = leaf.as<Expr>()) note_symbols(*size, ids);
      if (const auto* real = leaf.as<Argument::FloatBits>()) note_symbols(real->bits, ids);
      if (const auto* value = leaf.as<Argument::Reference>()) {
        note_symbols(program.values[value->id], ids);
      }
    });
  }
  const Footprint footprint = footprint_of(program, step);
  for (const BufferId id : united(footprint.reads, footprint.writes)) {
    if (const auto& type = program.buffers[id].type) note_symbols(*type, ids);
  }
  return ids;
}

std::vector<bool> escaping_buffers(const Program& program) {
  std::vector<bool> escapes = kept_buffers(program);
  const auto mark = [&](const std::vector<Argument>& arguments) {
    for (const ValueId id : references_in(arguments)) escapes[program.values[id].buffer] = true;
  };
  mark(program.outputs);
  for (const Step& step : program.steps) {
    if (!step.is_nest()) mark(step.call()->node.arguments);
  }
  return escapes;
}

void remove_dead_work(Program& program) {
  std::vector<bool> live = kept_buffers(program);
  for (const ValueId id : references_in(program.outputs)) live[program.values[id].buffer] = true;
  std::vector<Step> kept;
  for (auto step = program.steps.rbegin(); step != program.steps.rend(); ++step) {
    const std::vector<BufferId> writes = footprint_of(program, *step).writes;
    if (!step->mutates && (step->is_nest() || !must_run(program, *step->call()))) {
      if (std::none_of(writes.begin(), writes.end(), [&](BufferId id) { return live[id]; })) {
        continue;
      }
      if (step->is_nest()) step->nest() = with_live_stores(step->nest(), live);
    }
    for (const BufferId id : footprint_of(program, *step).reads) live[id] = true;
    kept.push_back(std::move(*step));
  }
  std::reverse(kept.begin(), kept.end());
  program.steps = std::move(kept);
}

std::vector<int> united(const std::vector<int>& a, const std::vector<int>& b) {
  std::vector<int> both;
  std::set_union(a.begin(), a.end(), b.begin(), b.end(), std::back_inserter(both));
  return both;
}

void append(std::string& out, const Step& step) {
  const TypedCall* const typed = step.typed();
  if (typed != nullptr && typed->prologue) out += cat("prologue ", *typed->prologue);
  out += step.is_nest() ? cat(step.nest()) : cat(step.call()->node, "\n");
  if (typed != nullptr && typed->generated)
    out += cat("or up to ", typed->generated->most_rows, " rows, ", typed->generated->nest);
  if (typed != nullptr && typed->epilogue) out += cat("epilogue ", *typed->epilogue);
  for (const LoopNest& sequel : step.sequels) out += cat("and then ", sequel);
  for (const LoopNest& member : step.batch) out += cat("and ", member);
  for (const Step& part : step.unfused) out += cat("or unfused, ", part);
}

void append(std::string& out, const Program& program) {
  const auto describe = [&](const std::vector<Argument>& arguments) {
    for (const ValueId id : references_in(arguments)) {
      out += cat("  v", id, " is in b", program.values[id].buffer, "\n");
    }
  };
  for (const Step& step : program.steps) {
    out += cat(step);
    if (!step.is_nest()) describe(step.call()->node.arguments);
    for (const BufferId id : footprint_of(program, step).writes) {
      const std::optional<TensorType>& type = program.buffers[id].type;
      out += cat("  writes b", id, ": ", type ? cat(*type) : "opaque", "\n");
    }
  }
  out += cat("return ", join(program.outputs), "\n");
  describe(program.outputs);
}

}  // namespace ferrite
