#include "plan/reuse.h"

#include <algorithm>

#include "ir/layout.h"

namespace ferrite {
namespace {

constexpr int kLongestHold = 24;  // steps

// The bytes in use while each step runs, for each of the budget's groups.
class Usage {
 public:
  Usage(const Executable& executable, const MemoryBudget& budget)
      : budget_(budget), by_group_(budget.limits.size()), peaks_(budget.limits.size()) {
    std::vector<double> live(by_group_.size());
    std::vector<bool> is_live(executable.buffers.size());
    const auto set = [&](BufferId id, bool lives) {
      if (id == kNoBuffer || is_live[id] == lives) return;
      is_live[id] = lives;
      if (const auto [group, bytes] = budget.cost_of(id); bytes > 0)
        live[group] += lives ? bytes : -bytes;
    };
    for (const BufferId id : executable.inputs) set(id, true);
    for (const BufferId id : executable.entry.released) set(id, false);
    for (const Instruction& instruction : executable.instructions) {
      for (const auto& [buffer, donor] : instruction.allocations) {
        set(donor, false);
        set(buffer, true);
      }
      for (const BufferId id : instruction.received) set(id, true);
      for (size_t group = 0; group < live.size(); ++group) {
        by_group_[group].push_back(live[group]);
        peaks_[group] = std::max(peaks_[group], live[group]);
      }
      for (const BufferId id : instruction.released) set(id, false);
    }
  }

  // Through the steps from `begin` up to `end`, if that does not raise the peak.
  bool try_holding(BufferId id, int begin, int end) {
    const auto [group, bytes] = budget_.cost_of(id);
    if (bytes == 0) return true;
    const std::span steps = std::span(by_group_[group]).subspan(begin, end - begin);
    if (std::ranges::any_of(steps, [&](double used) { return used + bytes > peaks_[group]; }))
      return false;
    for (double& used : steps) used += bytes;
    return true;
  }

 private:
  const MemoryBudget& budget_;
  std::vector<std::vector<double>> by_group_;
  std::vector<double> peaks_;
};

bool fills_same_memory(const TensorType& a, const TensorType& b) {
  return a == b || (a.dtype == b.dtype && a.device == b.device && a.elements() == b.elements() &&
                    is_dense(a) && is_dense(b));
}

}  // namespace

void reuse_memory(Executable& executable, const MemoryBudget& budget,
                  const std::vector<bool>& is_spare) {
  std::vector<Instruction>& instructions = executable.instructions;
  Usage usage(executable, budget);
  std::vector<int> made_at(is_spare.size());
  // The most recently finished buffer that fits, which is the likeliest to be in the cache.
  const auto take_donor = [&](BufferId buffer, int step, int segment_start) {
    for (int earlier = step; earlier-- > std::max(segment_start, step - kLongestHold);) {
      std::vector<BufferId>& released = instructions[earlier].released;
      const auto found = std::ranges::find_if(released, [&](BufferId id) {
        return is_spare[id] && made_at[id] >= segment_start &&
               fills_same_memory(executable.type_of(id), executable.type_of(buffer));
      });
      if (found == released.end()) continue;
      const BufferId donor = *found;
      if (!usage.try_holding(donor, earlier + 1, step)) break;
      released.erase(found);
      return donor;
    }
    return kNoBuffer;
  };
  auto segment = executable.segments.begin();
  for (int step = 0, segment_start = 0; step < instructions.size(); ++step) {
    if (segment != executable.segments.end() && segment->begin == step)
      segment_start = (segment++)->begin;
    for (auto& [buffer, donor] : instructions[step].allocations) {
      made_at[buffer] = step;
      if (donor == kNoBuffer) donor = take_donor(buffer, step, segment_start);
      if (donor != kNoBuffer) executable.buffers[donor].checks_layout = true;
    }
  }
}

}  // namespace ferrite
