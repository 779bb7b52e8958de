#include "codegen/neighbours.h"

#include <algorithm>
#include <numeric>

#include "codegen/pieces.h"
#include "ir/axes.h"
#include "ir/unroll.h"
#include "sym/polynomial.h"

namespace ferrite {
namespace {

constexpr int64_t kMostComponents = 4;    // an axis this short is jammed whole
constexpr int kMostJammedSize = 640;      // operations
constexpr double kWorthwhileShare = 0.7;  // of the work, that jamming may leave

// A rough count of the instructions at each point.
double work_at_a_point(const LoopNest& nest) {
  const std::vector<Placement> placements = place(nest);
  double work = 0;
  for (OpId id = 0; id < nest.body.size(); ++id) {
    const Op& op = nest.body[id];
    if (placements[id].axes == 0 || (nest.has_inner() && placements[id].level == Level::Row))
      continue;
    work += is_expensive(op.kind) || op.kind == OpKind::Div ? 8 : op.accesses_memory() ? 4 : 1;
  }
  return work;
}

// Whether a load takes what another takes at the next point of the axis.
bool has_overlapping_loads(const Body& body, int axis) {
  return std::ranges::any_of(body, [&](const Op& op) {
    if (op.kind != OpKind::Load || !op.index[0].uses_axis(axis)) return false;
    const std::optional<Expr> stride = stride_of(op.index[0], axis);
    if (!stride) return false;
    const Expr next = op.index[0] + *stride;
    return std::ranges::any_of(body, [&](const Op& other) {
      return other.kind == OpKind::Load && other.ref == op.ref && other.index[0] == next;
    });
  });
}

// Whether a load moves on by one element along both axes, as in a correlation. Its packs are then
// unaligned, unless several steps cut theirs from the same aligned ones.
bool slides_along(const Body& body, int axis, int packed_axis) {
  return std::ranges::any_of(body, [&](const Op& op) {
    return op.kind == OpKind::Load && !op.index[0].mentions().loaded &&
           stride_of(op.index[0], axis) == Expr(1) &&
           stride_of(op.index[0], packed_axis) == Expr(1);
  });
}

bool only_sums_once(const LoopNest& nest) {
  const std::vector<Placement> placements = place(nest);
  for (OpId id = 0; id < nest.body.size(); ++id) {
    const Op& op = nest.body[id];
    if (op.kind == OpKind::Reduce && (op.reducer() != Reducer::Sum || placements[id].pass > 1))
      return false;
  }
  return true;
}

bool can_jam(const LoopNest& nest) {
  return nest.slicing == Slicing::None && only_maps_and_reduces(nest);
}

// The factors to try along an axis, the best first.
std::vector<int> factors_along(const LoopNest& nest, int axis, bool is_packed) {
  if (!nest.extents[axis].is_constant()) return {};
  const int64_t extent = nest.extents[axis].constant();
  const bool is_outer = axis < nest.outer_rank;
  if (is_outer && extent <= kMostComponents) return {static_cast<int>(extent)};
  if (extent <= kMostComponents && nest.inner().size() > 1 && only_sums_once(nest))
    return {static_cast<int>(extent)};
  if (is_packed || !has_overlapping_loads(nest.body, axis) || (!is_outer && !only_sums_once(nest)))
    return {};
  std::vector<int> factors{4, 3, 2, 5, 7};
  std::erase_if(factors, [&](int factor) { return extent % factor != 0; });
  return factors;
}

}  // namespace

bool has_windows(const LoopNest& nest) {
  for (int axis = 0; axis < nest.rank(); ++axis) {
    if (has_overlapping_loads(nest.body, axis)) return true;
  }
  return false;
}

std::vector<int> neighbour_factors(const LoopNest& nest, int packed_axis, double least_points) {
  double points = nominal(product(nest.extents));
  if (nest.rank() == 0 || points < 2 * least_points || !can_jam(nest)) return {};
  std::vector<int> factors(nest.rank(), 1);
  LoopNest latest = nest;
  bool jams_windows = false;  // a second axis of them would take too many registers
  for (int axis = nest.rank(); axis-- > 0;) {
    for (const int factor : factors_along(nest, axis, axis == packed_axis)) {
      const bool is_whole = nest.extents[axis] == factor;
      if (factor < 2 || points < factor * least_points ||
          latest.body.size() * factor > 2 * kMostJammedSize || (jams_windows && !is_whole)) {
        continue;
      }
      factors[axis] = factor;
      LoopNest jammed = with_neighbours_jammed(nest, factors);
      if (!saves_work(latest, jammed, factor)) {
        factors[axis] = 1;
        continue;
      }
      latest = std::move(jammed);
      points /= factor;
      jams_windows |= !is_whole;
      break;
    }
  }
  if (std::ranges::max(factors) == 1) factors.clear();
  return factors;
}

std::vector<int> correlation_factors(const LoopNest& nest, int packed_axis, int lanes) {
  const int last = nest.rank() - 1;
  if (!nest.has_inner() || packed_axis < 0 || packed_axis >= nest.outer_rank || lanes == 1 ||
      mod(nest.extents[last], lanes) != 0 || lanes * nest.body.size() > kMostJammedSize ||
      !can_jam(nest) || !only_sums_once(nest) || !slides_along(nest.body, last, packed_axis)) {
    return {};
  }
  std::vector<int> factors(nest.rank(), 1);
  factors[last] = lanes;
  return factors;
}

std::vector<int> component_factors(const LoopNest& nest) {
  std::vector<int> factors(nest.rank(), 1);
  for (int axis = 0; axis < nest.outer_rank; ++axis) {
    if (!nest.extents[axis].is_constant()) continue;
    const int64_t extent = nest.extents[axis].constant();
    int64_t run = extent <= kMostComponents ? 1 : extent;
    for (const Op& op : nest.body) {
      if (const std::optional<Threshold> test = threshold_of(op, axis))
        run = std::gcd(run, test->position);
    }
    if (extent > 0 && extent <= kMostComponents * run)
      factors[axis] = static_cast<int>(extent / run);
  }
  return factors;
}

std::vector<int> cat_factors(const LoopNest& map) {
  const std::vector<int> components = component_factors(map);
  for (int axis = 0; axis < map.rank(); ++axis) {
    const int runs = components[axis];
    if (runs == 1 || map.extents[axis] == runs) continue;
    std::vector<int> factors(map.rank(), 1);
    factors[axis] = runs;
    if (saves_work(map, unrolled(map, factors), runs)) return factors;
  }
  return {};
}

bool saves_work(const LoopNest& nest, const LoopNest& jammed, int copies) {
  return jammed.body.size() <= kMostJammedSize &&
         work_at_a_point(jammed) <= kWorthwhileShare * copies * work_at_a_point(nest);
}

LoopNest with_neighbours_jammed(const LoopNest& nest, const std::vector<int>& factors) {
  LoopNest split = nest;
  std::vector<int> whole(nest.rank(), 1);
  for (int axis = nest.rank(); axis-- > 0;) {
    if (factors[axis] == 1) continue;
    split = with_axis_split(split, axis, factors[axis]);
    whole.insert(whole.begin() + axis + 1, factors[axis]);
  }
  return normalized(unrolled(split, whole));
}

}  // namespace ferrite
