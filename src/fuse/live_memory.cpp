#include "fuse/live_memory.h"

#include <algorithm>
#include <map>

namespace ferrite {

std::vector<BufferId> buffers_of(const Footprint& footprint) {
  return united(footprint.reads, footprint.writes);
}

LiveMemory::LiveMemory(const Program& program, const MemoryBudget& budget)
    : program_(program),
      budget_(budget),
      touched_(program.steps.size() + 1),
      uses_(program.buffers.size()),
      held_(budget.limits.size(), RangeSums(static_cast<int>(program.steps.size()))) {
  std::vector<Change> changes;
  for (const Step& step : program.steps) {
    changes.push_back({static_cast<int>(changes.size()), buffers_of(footprint_of(program, step))});
  }
  Change& exit = changes.emplace_back(Change{static_cast<int>(program.steps.size())});
  for (const ValueId id : references_in(program.outputs)) {
    exit.buffers.push_back(program.values[id].buffer);
  }
  for (Change& change : changes) change.buffers = owners_of(change.buffers);
  for (const BufferId owner : owners_of(program.inputs)) {
    uses_[owner].insert(kEntry);
    count(owner, 1);
  }
  exchange(changes);
}

bool LiveMemory::try_changes(std::vector<Change> changes) {
  std::map<int, double> allowed;  // by group
  for (Change& change : changes) {
    change.buffers = owners_of(change.buffers);
    for (const BufferId owner : change.buffers) {
      const int group = budget_.costs[owner].group;
      allowed[group] = std::max(budget_.limits[group], peak(group));
    }
  }
  exchange(changes);
  const bool fits = std::ranges::all_of(
      allowed, [&](const auto& entry) { return peak(entry.first) <= entry.second; });
  if (!fits) exchange(changes);
  return fits;
}

void LiveMemory::exchange(std::vector<Change>& changes) {
  std::set<BufferId> owners;
  for (const auto& [position, buffers] : changes) {
    owners.insert(buffers.begin(), buffers.end());
    owners.insert(touched_[position].begin(), touched_[position].end());
  }
  for (const BufferId owner : owners) count(owner, -1);
  for (auto& [position, buffers] : changes) {
    for (const BufferId owner : touched_[position]) uses_[owner].erase(position);
    for (const BufferId owner : buffers) uses_[owner].insert(position);
    touched_[position].swap(buffers);
  }
  for (const BufferId owner : owners) count(owner, 1);
}

std::vector<BufferId> LiveMemory::owners_of(const std::vector<BufferId>& buffers) const {
  std::vector<BufferId> owners;
  for (const BufferId id : buffers) {
    const BufferId owner = program_.buffers[id].storage;
    if (budget_.cost_of(owner).bytes > 0) owners.push_back(owner);
  }
  return owners;
}

void LiveMemory::count(BufferId owner, double sign) {
  const std::set<int>& uses = uses_[owner];
  const auto [group, bytes] = budget_.costs[owner];
  if (!uses.empty()) held_[group].add(*uses.begin(), *uses.rbegin(), sign * bytes);
}

}  // namespace ferrite
