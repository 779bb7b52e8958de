// Which axes make an NPU's grid.
#include <algorithm>

#include "support/integer.h"
#include "targets/triton/mapping.h"
#include "targets/triton/tilings/problem.h"

namespace ferrite::triton {
namespace {

// Of the cores' time. Past this, splitting a further axis only makes transfers shorter.
constexpr double kEnoughUse = 0.8;

struct Candidate {
  int axis;
  int64_t units;
};

struct Split {
  std::vector<int> programs;  // by candidate
  double use = 0;
};

// The best split of these axes, where each core's time is that of the largest block.
Split best_split(std::span<const Candidate> axes, int cores, int most_axes) {
  if (axes.empty()) return {{}, 1};
  const int64_t units = axes[0].units;
  Split best;
  for (int count = most_axes > 0 ? static_cast<int>(std::min<int64_t>(cores, units)) : 1; count > 0;
       --count) {
    const int64_t block = ceil_quotient(units, count);
    if (ceil_quotient(units, block) != count) continue;
    Split split = best_split(axes.subspan(1), cores / count, most_axes - (count > 1 ? 1 : 0));
    split.use *= static_cast<double>(units) / static_cast<double>(block);
    split.programs.insert(split.programs.begin(), count);
    if (split.use > best.use) best = std::move(split);
  }
  return best;
}

}  // namespace

std::vector<int> split_among_cores(const Problem& problem, uint64_t whole, int most_axes) {
  const LoopNest& nest = problem.nest;
  const int cores = problem.chip.cores;
  std::vector<Candidate> axes;
  for (int axis = 0; axis < nest.outer_rank; ++axis) {
    const int unit = block_unit(nest, problem.skeleton, axis);
    if (((whole >> axis) & 1) == 0)
      axes.push_back({axis, ceil_quotient(problem.extent(axis), unit)});
  }
  // Those that memory runs along come last.
  std::ranges::stable_partition(axes, [&](const Candidate& candidate) {
    return block_unit(nest, problem.skeleton, candidate.axis) == 1;
  });
  const auto extent_of = [&](const Candidate& one) { return nest.extents[one.axis]; };

  std::vector<int> programs(nest.outer_rank, 1);
  if (std::ranges::all_of(axes, &Expr::is_constant, extent_of)) {
    Split split;
    for (size_t count = 1; count <= axes.size() && split.use < kEnoughUse * cores; ++count) {
      split = best_split(std::span(axes).first(count), cores, most_axes);
    }
    for (size_t i = 0; i < split.programs.size(); ++i) programs[axes[i].axis] = split.programs[i];
    return programs;
  }
  // A bucket says little of each size, so at run time each axis takes the cores that are left.
  while (axes.size() > most_axes) axes.erase(std::ranges::min_element(axes, {}, &Candidate::units));
  for (const Candidate& candidate : axes) programs[candidate.axis] = cores;
  return programs;
}

}  // namespace ferrite::triton
