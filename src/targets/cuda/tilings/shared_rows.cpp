// Gives a thread several rows of a reduction, so that what they have in common is done once.
#include <algorithm>

#include "ir/unroll.h"
#include "targets/cuda/tilings/problem.h"

namespace ferrite::cuda {
namespace {

constexpr int kJammedRows = 4;
constexpr int kMostJammedOperations = 400;
constexpr int kShortestJammedRow = 32;

// Whether the rows along an outer axis all load the same elements of some operand.
bool shares_a_load(const Problem& problem, int axis) {
  for (OpId id = 0; id < problem.nest.body.size(); ++id) {
    const Placement& at = problem.placements[id];
    const bool is_shared = at.level == Level::Element && ((at.axes >> axis) & 1) == 0;
    if (is_shared && problem.nest.body[id].kind == OpKind::Load) return true;
  }
  return false;
}

std::vector<int> jam_factors(const Problem& problem) {
  const LoopNest& nest = problem.nest;
  const auto can_jam = [&](int axis, int64_t rows) {
    return problem.rows / rows * kShortestJammedRow >= problem.busy_threads() &&
           rows * nest.body.size() <= kMostJammedOperations && shares_a_load(problem, axis);
  };
  std::vector<int> factors(nest.rank(), 1);
  // A few components of a vector, such as a colour's, would each repeat their weight.
  const int last = nest.outer_rank - 1;
  const Expr& components = nest.extents[last];
  if (components.is_constant() && components.constant() <= kJammedRows) {
    if (can_jam(last, components.constant()))
      factors[last] = static_cast<int>(components.constant());
    return factors;
  }
  // A column's lanes are rows already.
  if (problem.skeleton != Skeleton::Row || !is_over_pairs(nest)) return factors;
  int64_t rows = kJammedRows;
  for (int axis = last; axis >= 0; --axis) {
    if (!problem.assumptions.divides(kJammedRows, nest.extents[axis]) || !can_jam(axis, rows))
      continue;
    factors[axis] = kJammedRows;
    rows *= kJammedRows;
  }
  return factors;
}

}  // namespace

Tilings shared_row_tilings(const Problem& problem, const Hardware& hardware) {
  const LoopNest& nest = problem.nest;
  if (nest.outer_rank == 0 || problem.row_length < kShortestJammedRow || nest.body.has_atomics() ||
      nest.body.has(OpKind::Scan) || nest.body.has(OpKind::ColumnSum)) {
    return {};
  }
  const std::vector<int> factors = jam_factors(problem);
  if (std::ranges::max(factors) == 1) return {};
  const LoopNest jammed = unrolled(nest, factors);
  Tilings tilings = loop_tilings(Problem(jammed, problem.workload, hardware));
  std::erase_if(tilings, [](const Tiling& tiling) { return tiling.last_axis_last; });
  for (Tiling& tiling : tilings) tiling.jam = factors;
  return tilings;
}

}  // namespace ferrite::cuda
