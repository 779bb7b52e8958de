#include "fuse/fuse.h"

#include <algorithm>
#include <queue>

#include "fuse/heuristics.h"
#include "fuse/live_memory.h"
#include "fuse/merge.h"
#include "fuse/rounding.h"
#include "fuse/step_graph.h"
#include "ir/attention_nest.h"
#include "ir/axes.h"
#include "support/interrupt.h"

namespace ferrite {
namespace {

struct Candidate {
  int64_t saved_bytes = 0;
  int first = 0, second = 0;
  int round = 0;  // it is stale if either step has changed since

  bool operator<(const Candidate& other) const {
    return std::tuple(saved_bytes, other.first, other.second) <
           std::tuple(other.saved_bytes, first, second);
  }
};

class Fuser {
 public:
  Fuser(Program& program, const MemoryBudget& budget)
      : program_(program),
        graph_(program),
        memory_(program, budget),
        escapes_(escaping_buffers(program)),
        users_(program.buffers.size()),
        writers_(program.buffers.size()),
        facts_(program.steps.size()) {
    for (const int step : graph_.order()) study(step);
  }

  std::vector<DeclinedFusion> run() {
    for (const int step : graph_.order()) propose(step, true);
    while (!queue_.empty()) {
      check_interrupt();
      const Candidate candidate = queue_.top();
      queue_.pop();
      if (is_current(candidate)) attempt(candidate);
    }
    std::vector<DeclinedFusion> declined_fusions;
    for (const auto& [candidate, reason] : declined_) {
      if (!is_current(candidate) || !feeds(candidate.first, candidate.second)) continue;
      declined_fusions.push_back({program_.steps[candidate.first].origins.back(),
                                  program_.steps[candidate.second].origins.back(), reason});
    }
    finish();
    return declined_fusions;
  }

  // It stops at calls, so that repeated layers still share kernels.
  void run_horizontally() {
    std::vector<int> open;
    for (const int id : graph_.order()) {
      check_interrupt();
      const Step& step = program_.steps[id];
      if (!step.is_nest() || !step.unfused.empty()) open.clear();
      if ((!can_fuse(id) && !step.scatters) || !step.batch.empty()) continue;
      if (std::none_of(open.begin(), open.end(),
                       [&](int other) { return try_fusing_horizontally(other, id); })) {
        open.insert(open.begin(), id);
        open.resize(std::min<size_t>(open.size(), kSiblingDistance));
      }
    }
    finish();
  }

 private:
  struct Facts {
    Footprint footprint;
    Traffic traffic;
    int changed_in = 0;
  };

  void finish() {
    std::vector<Step> steps;
    for (const int step : graph_.order()) steps.push_back(std::move(program_.steps[step]));
    program_.steps = std::move(steps);
  }

  void study(int id) {
    check_interrupt();
    const Step& step = program_.steps[id];
    Facts& facts = facts_[id];
    facts = {footprint_of(program_, step), {}, round_};
    if (step.is_nest()) facts.traffic = traffic_by_buffer(program_, step.nest());
    for (const auto& [buffer, bytes] : facts.traffic) users_[buffer].insert(id);
    for (const BufferId buffer : facts.footprint.writes) {
      if (step.is_nest()) writers_[buffer].insert(id);
    }
  }

  bool can_fuse(int id) const {
    const Step& step = program_.steps[id];
    return step.is_nest() && (!step.scatters || step.is_piece) && !is_attention(step.nest());
  }

  bool writes(int step, BufferId buffer) const {
    const std::vector<BufferId>& written = facts_[step].footprint.writes;
    return std::binary_search(written.begin(), written.end(), buffer);
  }

  bool feeds(int producer, int consumer) const {
    const std::vector<BufferId>& read = facts_[consumer].footprint.reads;
    return std::any_of(read.begin(), read.end(), [&](BufferId id) { return writes(producer, id); });
  }

  bool is_current(const Candidate& candidate) const {
    return std::ranges::all_of(std::array{candidate.first, candidate.second}, [&](int step) {
      return graph_.is_alive(step) && facts_[step].changed_in <= candidate.round;
    });
  }

  // A buffer may have thousands of readers, of which each reader need meet only its neighbours.
  std::vector<int> partners_on(BufferId buffer, int id) const {
    const std::set<int>& users = users_[buffer];
    if (writes(id, buffer)) return {users.begin(), users.end()};
    auto first = users.find(id);
    auto last = std::next(first);
    for (int i = 0; i < kSiblingsTried; ++i) {
      if (first != users.begin()) --first;
      if (last != users.end()) ++last;
    }
    return united({first, last}, {writers_[buffer].begin(), writers_[buffer].end()});
  }

  void propose(int id, bool only_later) {
    check_interrupt();
    if (!can_fuse(id)) return;
    std::map<int, double> savings;
    for (const auto& [buffer, bytes] : facts_[id].traffic) {
      // Sharing a number, such as a learning rate, saves nothing, and so many are better batched.
      const bool is_common_number =
          users_[buffer].size() >= kLeastBatched && program_.type_of(buffer).elements() == 1;
      for (const int other : partners_on(buffer, id)) {
        const int distance = graph_.position(other) - graph_.position(id);
        if (other == id || (only_later && distance < 0)) continue;
        const bool forwarded = writes(distance > 0 ? id : other, buffer);
        if (!forwarded && (is_common_number || std::abs(distance) > kSiblingDistance)) continue;
        savings[other] += std::min(bytes, facts_[other].traffic.at(buffer)) * (forwarded ? 2 : 1);
      }
    }
    for (const auto& [other, bytes] : savings) {
      if (!can_fuse(other)) continue;
      const bool later = graph_.position(other) > graph_.position(id);
      queue_.push({static_cast<int64_t>(std::min(bytes, 1e18)), later ? id : other,
                   later ? other : id, round_});
    }
  }

  int buffers_of_both(int a, int b) const {
    Traffic both = facts_[a].traffic;
    both.insert(facts_[b].traffic.begin(), facts_[b].traffic.end());
    return static_cast<int>(both.size());
  }

  // Whether a larger nest reads the step's results, and might join it, as a softmax's last map
  // does.
  bool is_broadcast(int id) const {
    const double points = nominal(product(program_.steps[id].nest().extents));
    const auto is_larger = [&](int user) {
      return can_fuse(user) && nominal(product(program_.steps[user].nest().extents)) > points;
    };
    return std::ranges::any_of(facts_[id].footprint.writes, [&](BufferId buffer) {
      return std::ranges::any_of(users_[buffer], is_larger);
    });
  }

  void attempt(Candidate candidate) {
    auto& [saved_bytes, first, second, round] = candidate;
    // Independent steps may have changed places since.
    if (graph_.position(first) > graph_.position(second)) std::swap(first, second);
    Merged merged{.reason = "another step has to run between them"};
    const Step &a = program_.steps[first], &b = program_.steps[second];
    if (buffers_of_both(first, second) > kMostBuffers) {
      merged.reason = "the kernel would have too many buffers";
    } else if (is_faster_in_packs(a.device, a.nest(), b.nest()) && !is_broadcast(second)) {
      merged.reason = "the work on each row is faster for many rows at once";
    } else if (graph_.can_join(first, second)) {
      merged = merge(program_, a.nest(), b.nest());
    }
    if (merged.nest && try_join(first, second, *merged.nest)) return propose(first, false);
    declined_.emplace_back(candidate,
                           merged.nest ? "it would raise the peak of memory" : merged.reason);
  }

  // The buffers that only these two steps need, which go when they are joined.
  std::vector<BufferId> private_to(int first, int second) const {
    std::vector<BufferId> buffers =
        united(facts_[first].footprint.writes, facts_[second].footprint.writes);
    std::erase_if(buffers, [&](BufferId id) {
      return !program_.buffers[id].computed || escapes_[id] ||
             users_[id].size() > users_[id].count(first) + users_[id].count(second);
    });
    return buffers;
  }

  // Whether the join keeps within the budget: it computes the second step's results sooner, and
  // whatever that step needs.
  bool fits_in_memory(int first, int second, const std::vector<BufferId>& unused) {
    std::vector<BufferId> both =
        united(buffers_of(facts_[first].footprint), buffers_of(facts_[second].footprint));
    std::erase_if(both, [&](BufferId id) { return std::ranges::binary_search(unused, id); });
    std::vector<LiveMemory::Change> changes;
    for (const auto [position, step] : graph_.moves_to_join(first, second)) {
      changes.push_back({position});
      if (step == StepGraph::kGap) continue;
      changes.back().buffers = step == first ? both : buffers_of(facts_[step].footprint);
    }
    return memory_.try_changes(std::move(changes));
  }

  bool try_join(int first, int second, const LoopNest& nest) {
    const std::vector<BufferId> unused = private_to(first, second);
    if (!fits_in_memory(first, second, unused)) return false;
    for (const int step : {first, second}) {
      for (const auto& [buffer, bytes] : facts_[step].traffic) users_[buffer].erase(step);
      for (const BufferId buffer : facts_[step].footprint.writes) writers_[buffer].erase(step);
    }
    Step& step = program_.steps[first];
    step.nest() = normalized(unused.empty() ? nest : without_stores(nest, unused));
    step.origins = united(step.origins, program_.steps[second].origins);
    const Step& other = program_.steps[second];
    step.mutates |= other.mutates;
    step.is_piece = (step.is_piece || other.is_piece) && can_fuse(first) && can_fuse(second);
    step.scatters |= other.scatters;
    graph_.join(first, second);
    ++round_;
    study(first);
    return true;
  }

  // The pieces of one buffer are kept in order, but need not be.
  bool only_share_a_cat(int first, int second) const {
    const Step &a = program_.steps[first], &b = program_.steps[second];
    return a.is_piece && b.is_piece && !a.mutates && !b.mutates && !feeds(first, second);
  }

  bool try_fusing_horizontally(int first, int second) {
    const Step& a = program_.steps[first];
    const Step& b = program_.steps[second];
    if (a.device != b.device || a.scatters != b.scatters ||
        ((a.scatters || a.nest().rank() > 1) && a.nest().extents != b.nest().extents) ||
        (graph_.follows_directly(first, second) && !only_share_a_cat(first, second)) ||
        buffers_of_both(first, second) > kMostHorizontalBuffers ||
        !graph_.can_join(first, second)) {
      return false;
    }
    std::optional<LoopNest> both;
    if (!a.scatters) both = fuse_horizontally(a.nest(), b.nest());
    if (!both) both = fuse_side_by_side(a.nest(), b.nest());
    return both && try_join(first, second, *both);
  }

  Program& program_;
  StepGraph graph_;
  LiveMemory memory_;
  std::vector<bool> escapes_;
  std::vector<std::set<int>> users_, writers_;  // by buffer: the nests that touch it
  std::vector<Facts> facts_;
  std::priority_queue<Candidate> queue_;
  std::vector<std::pair<Candidate, std::string>> declined_;
  int round_ = 0;
};

}  // namespace

std::vector<DeclinedFusion> fuse(Program& program, const MemoryBudget& budget) {
  for (Step& step : program.steps) {
    check_interrupt();
    if (step.is_nest() && !is_attention(step.nest())) step.nest() = normalized(step.nest());
  }
  std::vector<DeclinedFusion> declined_fusions = Fuser(program, budget).run();
  for (Step& step : program.steps) {
    check_interrupt();
    if (step.is_nest()) step.nest() = with_final_roundings(step.nest());
  }
  return declined_fusions;
}

void fuse_horizontally(Program& program, const MemoryBudget& budget) {
  Fuser(program, budget).run_horizontally();
}

}  // namespace ferrite
