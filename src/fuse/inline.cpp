#include "fuse/inline.h"

#include <algorithm>
#include <map>

#include "fuse/heuristics.h"
#include "fuse/kernel_size.h"
#include "fuse/live_memory.h"
#include "fuse/one_hot.h"
#include "fuse/proven_checks.h"
#include "fuse/rounding.h"
#include "fuse/shared_loads.h"
#include "ir/layout.h"
#include "lower/index_checks.h"
#include "support/interrupt.h"
#include "sym/bounds.h"

namespace ferrite {
namespace {

// A buffer this much smaller than the tensor being read stays in cache.
constexpr double kSmallShare = 1.0 / 8;

LoopNest with_reads_as_loads(const LoopNest& nest) {
  return rewritten(nest, [](Op op, Body& body) {
    if (op.kind == OpKind::Read) {
      op.kind = OpKind::Load;
      op.index = {op.index.back()};
    }
    return body.add(std::move(op));
  });
}

// Whether a reduction reads a window that moves with its row.
bool slides(const LoopNest& reader, const Op& read) {
  return std::any_of(read.index.begin(), read.index.end() - 1, [&](const Expr& coordinate) {
    const uint64_t axes = coordinate.mentions().axes;
    return (axes & reader.inner_mask()) != 0 && (axes & reader.outer_mask()) != 0;
  });
}

// Whether the nest has many times more points than any operand has elements.
bool has_few_operands(const Program& program, const LoopNest& nest) {
  const double points = nominal(product(nest.extents));
  return std::ranges::none_of(nest.body, [&](const Op& op) {
    return (op.kind == OpKind::Read || op.kind == OpKind::Load) &&
           nominal(program.type_of(op.ref).elements()) > kSmallShare * points;
  });
}

class Inliner {
 public:
  Inliner(Program& program, const MemoryBudget& budget)
      : program_(program),
        memory_(program, budget),
        must_exist_(escaping_buffers(program)),
        demands_(program.buffers.size()),
        readers_(program.buffers.size()) {}

  void run() {
    survey();
    for (int position = 0; position < program_.steps.size(); ++position) {
      check_interrupt();
      Step& step = program_.steps[position];
      if (!step.is_nest()) continue;
      // Every earlier map that this step still reads is stored.
      if (step.nest().body.has(OpKind::Read)) step.nest() = with_reads_as_loads(step.nest());
      step.nest() = without_one_hot_sums(without_proven_checks(pruned(std::move(step.nest()))));
      const BufferId buffer = step.defines;
      if (buffer != kNoBuffer && !must_exist_[buffer] &&
          (is_worth_inlining(program_, step.nest(), demands_[buffer]) || adds_little(position)) &&
          try_inlining(position)) {
        step = {};
      }
    }
    remove_dead_work(program_);
    drop_needless_standby_checks(program_);
  }

 private:
  // By map: the position of the first step after it that changes what it, or a map in it, reads.
  std::vector<int> deadlines() const {
    std::map<BufferId, std::vector<int>> mutations;  // by storage
    const int end = static_cast<int>(program_.steps.size());
    for (int position = 0; position < end; ++position) {
      if (!program_.steps[position].mutates) continue;
      for (const BufferId id : footprint_of(program_, program_.steps[position]).writes)
        mutations[program_.buffers[id].storage].push_back(position);
    }
    std::vector<int> deadlines(program_.buffers.size(), end);
    for (int position = 0; position < end && !mutations.empty(); ++position) {
      const Step& step = program_.steps[position];
      if (step.defines == kNoBuffer) continue;
      int& deadline = deadlines[step.defines];
      for (const BufferId id : footprint_of(program_, step).reads) {
        const std::vector<int>& changes = mutations[program_.buffers[id].storage];
        const auto next = std::ranges::upper_bound(changes, position);
        deadline = std::min(deadline, next == changes.end() ? end : *next);
        if (deadlines[id] > position) deadline = std::min(deadline, deadlines[id]);  // else stored
      }
    }
    return deadlines;
  }

  void survey() {
    const std::vector<int> deadline = deadlines();
    for (int position = 0; position < program_.steps.size(); ++position) {
      const Step& step = program_.steps[position];
      if (step.mutates) {
        for (const BufferId id : footprint_of(program_, step).writes) must_exist_[id] = true;
      }
      if (!step.is_nest()) continue;
      std::map<BufferId, Demand> demands;
      const bool pairs = has_few_operands(program_, step.nest());
      for (const Op& op : step.nest().body) {
        if (op.kind == OpKind::Load) must_exist_[op.ref] = true;
        if (op.kind != OpKind::Read) continue;
        Demand& demand = demands[op.ref];
        demand.points = nominal(product(step.nest().extents));
        ++demand.reads;
        demand.reduces = step.nest().has_inner();
        demand.gathers |= op.index.back().mentions().loaded;
        demand.slides |= slides(step.nest(), op);
        demand.pairs = pairs;
        demand.scrambles |= op.mask != kNoOp && op.index.size() > 1 &&
                            op.index[op.index.size() - 2].mentions().divisions > 0;
        demand.destination = position;
      }
      for (const auto& [buffer, demand] : demands) {
        if (step.stands_by_for.empty())  // most are dropped, and must not sway the choice
          demands_[buffer].push_back(demand);
        readers_[buffer].push_back(position);
        if (position >= deadline[buffer]) must_exist_[buffer] = true;
      }
    }
    find_destinations();
  }

  // A map whose readers all lead to one nest leads there too.
  void find_destinations() {
    std::vector<int> destinations(program_.steps.size());
    for (int position = static_cast<int>(destinations.size()); position-- > 0;) {
      destinations[position] = position;
      const BufferId buffer = program_.steps[position].defines;
      if (buffer == kNoBuffer || must_exist_[buffer]) continue;
      std::vector<Demand>& demands = demands_[buffer];
      for (Demand& demand : demands) demand.destination = destinations[demand.destination];
      if (have_one_destination(demands)) destinations[position] = demands[0].destination;
    }
  }

  // Whether the map's only reader, which takes it under a mask, has done its costly work already.
  // An update of a slice has, where the slice is of a map that is inlined too.
  bool adds_little(int position) const {
    const Step& definition = program_.steps[position];
    const std::vector<int>& readers = readers_[definition.defines];
    if (readers.size() != 1) return false;
    const LoopNest& reader = program_.steps[readers[0]].nest();
    const bool is_masked = std::ranges::none_of(reader.body, [&](const Op& op) {
      return op.kind == OpKind::Read && op.ref == definition.defines && op.mask == kNoOp;
    });
    return is_masked && is_cheap_addition(reader, with_inlined(reader, definition));
  }

  // Inlines a map into all of its readers or none, so that they all see one rounding of it.
  bool try_inlining(int position) {
    const Step& definition = program_.steps[position];
    const std::vector<int>& readers = readers_[definition.defines];
    std::vector<Step> expanded;
    std::vector<LiveMemory::Change> changes{{position}};
    for (const int reader : readers) {
      check_interrupt();
      const LoopNest& before = program_.steps[reader].nest();
      expanded.push_back({.work = with_inlined(before, definition)});
      if (is_too_large(expanded.back().nest(), before)) return false;
      changes.push_back({reader, buffers_of(footprint_of(program_, expanded.back()))});
    }
    if (!memory_.try_changes(std::move(changes))) return false;
    for (size_t i = 0; i < readers.size(); ++i) {
      Step& reader = program_.steps[readers[i]];
      reader.nest() = std::move(expanded[i].nest());
      reader.origins = united(reader.origins, definition.origins);
    }
    return true;
  }

  LoopNest with_inlined(const LoopNest& reader, const Step& definition) const {
    LoopNest result{reader.extents, reader.outer_rank, {}};
    Copier copier(reader.body, reader.axes());
    for (OpId id = 0; id < reader.body.size(); ++id) {
      Op op = copier.translate(id);
      if (op.kind != OpKind::Read || op.ref != definition.defines) {
        copier.bind(id, result.body.add(std::move(op)));
        continue;
      }
      const std::optional<LoopNest> untagged =
          untagged_if_skipped(definition.nest(), reader.body[id], reader);
      copier.bind(id, paste(untagged ? *untagged : definition.nest(), op, result.body));
    }
    return with_shared_loads(pruned(std::move(result)));
  }

  // The definition's value at the Read's coordinates, under its mask.
  OpId paste(const LoopNest& definition, const Op& read, Body& body) const {
    Copier copier(definition.body, {read.index.begin(), read.index.end() - 1});
    OpId value = kNoOp;
    for (OpId id = 0; id < definition.body.size(); ++id) {
      Op op = copier.translate(id);
      if (op.writes()) {
        value = op.args[0];
        continue;
      }
      if (read.mask != kNoOp && needs_mask(op, read)) op.mask = body.both(op.mask, read.mask);
      copier.bind(id, body.add(std::move(op)));
    }
    if (program_.buffers[read.ref].rounds) value = as_stored(body, value, read.stored);
    return after_checks(body, value, read.index);
  }

  // A parameter that is safe to load anyway is then loaded once, not once under each mask.
  bool needs_mask(const Op& op, const Op& read) const {
    if (op.kind != OpKind::Load) return op.is_check();
    const TensorType& source = program_.type_of(op.ref);
    const Expr elements = source.elements();
    return !is_dense(source) ||
           nominal(elements) > kSmallShare * nominal(program_.type_of(read.ref).elements()) ||
           !is_nonnegative(op.index[0]) || !is_at_most(op.index[0] + 1, elements);
  }

  Program& program_;
  LiveMemory memory_;
  std::vector<bool> must_exist_;
  std::vector<std::vector<Demand>> demands_;
  std::vector<std::vector<int>> readers_;  // by buffer: positions
};

}  // namespace

void inline_maps(Program& program, const MemoryBudget& budget) { Inliner(program, budget).run(); }

}  // namespace ferrite
