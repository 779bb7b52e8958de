#include "plan/batches.h"

#include <algorithm>
#include <map>

#include "fuse/heuristics.h"
#include "fuse/live_memory.h"
#include "fuse/step_graph.h"
#include "ir/footprint.h"
#include "plan/numbering.h"
#include "support/interrupt.h"

namespace ferrite {
namespace {

constexpr size_t kMostBatched = 256;

bool has_fixed_length(const LoopNest& nest) {
  return nest.rank() == 1 && nest.extents[0].is_constant() && nest.extents[0].constant() > 1;
}

// The nest, with its length passed at run time as this symbol.
LoopNest with_hidden_length(const LoopNest& nest, int symbol) {
  const std::vector<Expr> extents{Expr::symbol(symbol, 2)};
  return reindexed(nest, extents, nest.outer_rank, make_axes(extents));
}

class Batcher {
 public:
  Batcher(Program& program, const MemoryBudget& budget)
      : program_(program), graph_(program), memory_(program, budget) {
    for (const Step& step : program.steps) footprints_.push_back(footprint_of(program, step));
  }

  // Steps join the latest batch of their form, or else start one.
  void gather(const std::vector<int>& alike) {
    int first = alike[0];
    for (const int id : std::span(alike).subspan(1)) {
      check_interrupt();
      if (!try_joining(first, id)) first = id;
    }
  }

  void finish() {
    std::vector<Step> steps;
    for (const int id : graph_.order()) {
      steps.push_back(std::move(program_.steps[id]));
      if (!steps.back().batch.empty()) equalise(steps.back());
    }
    program_.steps = std::move(steps);
  }

 private:
  // Whether a step must wait for one that it follows directly.
  bool conflict(const Footprint& earlier, const Footprint& later) const {
    const auto meet = [&](const std::vector<BufferId>& some, const std::vector<BufferId>& others,
                          bool pieces_do) {
      return std::ranges::any_of(some, [&](BufferId a) {
        return (pieces_do || !program_.buffers[a].in_pieces) &&
               std::ranges::any_of(others, [&](BufferId b) {
                 return program_.buffers[a].storage == program_.buffers[b].storage;
               });
      });
    };
    return meet(later.reads, earlier.writes, true) || meet(later.writes, earlier.reads, true) ||
           meet(later.writes, earlier.writes, false);
  }

  bool try_joining(int first, int second) {
    Step &batch = program_.steps[first], &member = program_.steps[second];
    const Footprint &ours = footprints_[first], &theirs = footprints_[second];
    if (batch.batch.size() + 1 == kMostBatched || batch.mutates != member.mutates ||
        graph_.position(second) < graph_.position(first) || !graph_.can_join(first, second)) {
      return false;
    }
    if (graph_.follows_directly(first, second) && (member.mutates || conflict(ours, theirs)))
      return false;
    Footprint both{united(ours.reads, theirs.reads), united(ours.writes, theirs.writes)};
    std::vector<LiveMemory::Change> changes;
    for (const auto [position, step] : graph_.moves_to_join(first, second)) {
      changes.push_back({position});
      if (step != StepGraph::kGap)
        changes.back().buffers = buffers_of(step == first ? both : footprints_[step]);
    }
    if (!memory_.try_changes(std::move(changes))) return false;
    footprints_[first] = std::move(both);
    batch.batch.push_back(std::move(member.nest()));
    batch.origins = united(batch.origins, member.origins);
    batch.scatters |= member.scatters;
    graph_.join(first, second);
    return true;
  }

  // Hides lengths that differ. The longest goes first, as the one that the kernel is tuned for.
  void equalise(Step& step) {
    std::vector<LoopNest>& members = step.batch;
    const auto differs = [&](const LoopNest& nest) { return nest.extents != step.nest().extents; };
    if (!has_fixed_length(step.nest()) || std::ranges::none_of(members, differs)) return;
    members.push_back(std::move(step.nest()));
    std::ranges::stable_sort(members, std::greater{},
                             [](const LoopNest& nest) { return nest.extents[0].constant(); });
    for (LoopNest& nest : members) {
      program_.fixed_symbols.emplace_back(program_.symbol_count, nest.extents[0].constant());
      nest = with_hidden_length(nest, program_.symbol_count++);
    }
    step.nest() = std::move(members.front());
    members.erase(members.begin());
  }

  Program& program_;
  StepGraph graph_;
  LiveMemory memory_;
  std::vector<Footprint> footprints_;  // by step
};

// Text that is equal for steps that can share a kernel.
std::string form_of(const Program& program, const Step& step) {
  const LoopNest& nest = step.nest();
  const bool hides = has_fixed_length(nest);
  const LoopNest general = hides ? with_hidden_length(nest, program.symbol_count) : nest;
  return cat(step.device, hides, "\n", identity_of(numbered(program, {}, general).nest));
}

// Lists of steps of one form. As in horizontal fusion, none reaches across a call.
std::vector<std::vector<int>> repeated_forms(const Program& program,
                                             const TargetInfo& target_info) {
  std::vector<std::vector<int>> repeated;
  std::vector<int> run;
  const auto end_run = [&] {
    std::map<std::string, std::vector<int>> by_form;
    if (run.size() >= kLeastBatched) {
      for (const int id : run) by_form[form_of(program, program.steps[id])].push_back(id);
    }
    for (auto& [form, steps] : by_form) {
      if (steps.size() >= kLeastBatched) repeated.push_back(std::move(steps));
    }
    run.clear();
  };
  for (int id = 0; id < program.steps.size(); ++id) {
    const Step& step = program.steps[id];
    if (!step.is_nest() || std::ranges::any_of(step.nest().body, &Op::multiplies_matrices)) {
      end_run();
    } else if (target_info.batches_launches(step.device)) {
      run.push_back(id);
    }
  }
  end_run();
  std::ranges::sort(repeated);
  return repeated;
}

}  // namespace

int batch_launches(Program& program, const TargetInfo& target_info, const MemoryBudget& budget) {
  const std::vector<std::vector<int>> repeated = repeated_forms(program, target_info);
  if (repeated.empty()) return 0;
  const size_t before = program.steps.size();
  Batcher batcher(program, budget);
  for (const std::vector<int>& alike : repeated) batcher.gather(alike);
  batcher.finish();
  return static_cast<int>(before - program.steps.size());
}

}  // namespace ferrite
