// Tilings that first change a nest's loops: by unroll-and-jam, or by exchanging two axes.
#include <algorithm>

#include "codegen/neighbours.h"
#include "codegen/scan_chunks.h"
#include "ir/axes.h"
#include "ir/unroll.h"
#include "targets/cuda/tilings/problem.h"

namespace ferrite::cuda {
namespace {

constexpr int kJammedRows = 4;
constexpr int kMostJammedOperations = 400;
constexpr int kShortestJammedRow = 32;
constexpr int kLongestUnrolledRow = 12;
constexpr int kMostJammedComponents = 64;
constexpr int kMostSkippedRuns = 8, kShortestSkippedRun = 16;

// `changed` is what the tilings' `field` makes of the nest, once it has this value.
template <typename Value>
Tilings tilings_after(const LoopNest& changed, Value Tiling::* field, const Value& value,
                      const Problem& problem, const Hardware& hardware) {
  Tilings tilings = loop_tilings(Problem(changed, problem.workload, hardware));
  std::erase_if(tilings, [](const Tiling& tiling) { return tiling.last_axis_last; });
  for (Tiling& tiling : tilings) tiling.*field = value;
  return tilings;
}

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
  const int last = nest.outer_rank - 1;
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
  return tilings_after(unrolled(nest, factors), &Tiling::jam, factors, problem, hardware);
}

Tilings short_row_tilings(const Problem& problem, const Hardware& hardware) {
  const LoopNest& nest = problem.nest;
  if (!can_unroll_rows(nest) || lies_across_rows(nest) || nest.body.has_atomics() ||
      problem.rows < problem.busy_threads() || problem.row_length > kLongestUnrolledRow ||
      problem.row_length * nest.body.size() > 2 * kMostJammedOperations) {
    return {};
  }
  Tilings tilings = tilings_after(normalized(with_rows_unrolled(nest)), &Tiling::unrolls_rows, true,
                                  problem, hardware);
  tilings.resize(std::min<size_t>(tilings.size(), 2));
  return tilings;
}

Tilings neighbour_tilings(const Problem& problem, const Hardware& hardware) {
  const auto least_points = static_cast<double>(2 * problem.busy_threads());
  std::vector<int> factors = neighbour_factors(problem.nest, problem.axis, least_points);
  if (factors.empty()) factors = correlation_factors(problem.nest, problem.axis, problem.lanes);
  if (factors.empty()) return {};
  Tilings tilings = tilings_after(with_neighbours_jammed(problem.nest, factors),
                                  &Tiling::neighbours, factors, problem, hardware);
  // Jamming takes many registers, so fewer lanes are the second guess.
  const auto narrower = std::ranges::find_if(
      tilings, [&](const Tiling& tiling) { return tiling.lanes < tilings[0].lanes; });
  if (narrower != tilings.end()) std::rotate(tilings.begin() + 1, narrower, narrower + 1);
  return tilings;
}

Tilings narrow_transposition_tilings(const Problem& problem, const Hardware& hardware) {
  const LoopNest& nest = problem.nest;
  const int down = nest.has_inner() ? -1 : transposed_axis(nest);
  if (down < 0 || nest.body.has_atomics() || problem.rows < 8 * problem.busy_threads()) return {};
  for (const int axis : {down, nest.rank() - 1}) {
    const Expr& extent = nest.extents[axis];
    if (!extent.is_constant() || extent.constant() > kLongestUnrolledRow ||
        extent.constant() * nest.body.size() > kMostJammedOperations)
      continue;
    std::vector<int> factors(nest.rank(), 1);
    factors[axis] = static_cast<int>(extent.constant());
    Tilings tilings = tilings_after(with_neighbours_jammed(nest, factors), &Tiling::neighbours,
                                    factors, problem, hardware);
    tilings.resize(std::min<size_t>(tilings.size(), 1));
    return tilings;
  }
  return {};
}

Tilings component_tilings(const Problem& problem) {
  const LoopNest& nest = problem.nest;
  if (nest.has_inner() || nest.body.has_atomics()) return {};
  std::vector<int> factors(nest.rank(), 1);
  int64_t components = 1;
  for (int axis = nest.rank() - 1; axis > 0 && nest.extents[axis].is_constant(); --axis) {
    if (components * nest.extents[axis].constant() > kMostJammedComponents) break;
    factors[axis] = static_cast<int>(nest.extents[axis].constant());
    components *= factors[axis];
  }
  if (components <= kJammedRows || problem.rows / components < problem.busy_threads() / 4 ||
      components * nest.body.size() > kMostJammedComponents * kMostJammedOperations / 2) {
    return {};
  }
  const LoopNest jammed = with_neighbours_jammed(nest, factors);
  if (!saves_work(nest, jammed, static_cast<int>(components))) return {};
  // As few points for each thread as make whole packs.
  int lanes = 1;
  while (lanes * components % problem.lanes != 0) lanes *= 2;
  lanes = problem.lanes_dividing(jammed.extents.back(), lanes);
  return {{.neighbours = factors, .lanes = lanes, .inner_threads = kSmallBlock}};
}

Tilings cat_tilings(const Problem& problem, const Hardware& hardware) {
  const LoopNest& nest = problem.nest;
  if (nest.has_inner() || nest.body.has_atomics() || problem.rows < 8 * problem.busy_threads())
    return {};
  const std::vector<int> factors = cat_factors(nest);
  if (factors.empty()) return {};
  return tilings_after(unrolled(nest, factors), &Tiling::jam, factors, problem, hardware);
}

Tilings skipping_tilings(const Problem& problem, const Hardware& hardware) {
  const LoopNest& nest = problem.nest;
  if (nest.has_inner() || nest.rank() < 2 || problem.rows < 16 * problem.busy_threads()) return {};
  const OpId mask = Packing(nest, problem.assumptions, problem.axis, 1).common_mask();
  if (mask == kNoOp || ((problem.placements[mask].axes >> problem.axis) & 1) != 0) return {};
  std::vector<int> factors(nest.rank(), 1);
  int& runs = factors.back();
  while (runs < kMostSkippedRuns && 2 * runs * nest.body.size() <= 2 * kMostJammedOperations &&
         nest.extents.back().is_constant() &&
         nest.extents.back().constant() % (2 * runs * kShortestSkippedRun) == 0) {
    runs *= 2;
  }
  if (runs == 1) return {};
  return tilings_after(unrolled(nest, factors), &Tiling::jam, factors, problem, hardware);
}

Tilings exchanged_tilings(const Problem& problem, const Hardware& hardware) {
  const LoopNest& nest = problem.nest;
  const int down = transposed_axis(nest);
  if (down < 0) return {};
  const Packing across(nest, problem.assumptions, down, problem.lanes);
  for (const OpId id : writes_of(nest.body)) {
    const Op& store = nest.body[id];
    if (walk_of(store, down, problem.placements) != Walk::Contiguous ||
        (across.is_wide(id) && store.mask == kNoOp)) {
      continue;
    }
    return tilings_after(with_last_outer_axis(nest, down), &Tiling::last_outer_axis, down, problem,
                         hardware);
  }
  return {};
}

}  // namespace ferrite::cuda
