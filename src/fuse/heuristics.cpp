#include "fuse/heuristics.h"

#include <algorithm>

#include "fuse/kernel_size.h"
#include "ir/axes.h"

namespace ferrite {
namespace {

constexpr int kMostInlinedOperations = 160;
// The operations that inlining may repeat many times over, as under a broadcast.
constexpr int kMostRepeatedOperations = 24;
constexpr double kManyTimes = 4, kWideWindow = 12;
constexpr int kManyGatheredLoads = 8;    // with their indices and weights
constexpr double kManyPoints = 1 << 20;  // which take longer than a launch
// Storing a map costs a write and a read of its own size.
constexpr double kBreakEvenTraffic = 1.9;

// What inlining a map in all its readers would repeat.
struct Repetition {
  double evaluations = 0;  // of each element
  double sweeps = 0;       // over its operands
  bool rereads = false;    // each of its loads, in windows or by gathers
  bool in_reductions = false, in_pairs = false;
};

Repetition repetition(const std::vector<Demand>& demands, double points) {
  Repetition all;
  for (const Demand& demand : demands) {
    const double share = demand.points / points, evaluations = demand.reads * share;
    const bool is_large = demand.points > kManyPoints;
    all.evaluations += evaluations;
    all.sweeps += std::min(share, 1.0);
    all.rereads |= (demand.reads > 2 || demand.slides) && evaluations > 1.5;
    all.rereads |= demand.gathers && evaluations > kManyTimes && is_large;
    all.in_reductions |= demand.reduces;
    all.in_pairs |= demand.pairs && share > kManyTimes && is_large;
  }
  return all;
}

}  // namespace

bool have_one_destination(const std::vector<Demand>& demands) {
  return !demands.empty() && std::ranges::all_of(demands, [&](const Demand& demand) {
    return demand.destination == demands[0].destination;
  });
}

bool is_worth_inlining(const Program& program, const LoopNest& definition,
                       const std::vector<Demand>& demands) {
  const Body& body = definition.body;
  if (body.size() > kMostInlinedOperations) return false;
  const double points = std::max(nominal(product(definition.extents)), 1.0);
  const auto [evaluations, sweeps, rereads, in_reductions, in_pairs] = repetition(demands, points);
  // Components that each have their own work would all be computed at every point.
  const auto scrambles = [](const Demand& demand) { return demand.scrambles; };
  if (body.size() > 2 * kMostRepeatedOperations && body.has(OpKind::Inside) &&
      std::ranges::any_of(demands, scrambles))
    return false;
  if (is_filter(definition) && (evaluations > 1 || in_reductions)) return false;
  if (evaluations <= 1) return true;

  const auto count = [&](const auto& test) {
    return std::count_if(body.begin(), body.end(), test);
  };
  const bool expensive = count([](const Op& op) { return is_expensive(op.kind); }) > 0;
  const auto loads = count([](const Op& op) { return op.kind == OpKind::Load; });
  if (in_pairs && (body.has(OpKind::Div) || body.has(OpKind::Sqrt))) return false;
  if (rereads && (expensive || loads > 1)) return false;
  if (body.has(OpKind::CheckIndex) && loads >= kManyGatheredLoads && evaluations >= 2) return false;
  // Neighbouring taps share no load whose index is clamped or wrapped.
  if (rereads && evaluations > kWideWindow && size_of(definition).index_operations > 0)
    return false;
  if (evaluations > kManyTimes && (expensive || body.size() > kMostRepeatedOperations))
    return false;

  // A few readers that end up in one kernel share a sweep, as assignments to slices do.
  if (have_one_destination(demands) && evaluations <= kManyTimes && !expensive) return true;

  const BufferId own = body[writes_of(body).front()].ref;
  double read = 0;
  for (const auto& [buffer, bytes] : traffic_by_buffer(program, definition)) {
    if (buffer != own) read += bytes;
  }
  return sweeps <= 1 || read < kBreakEvenTraffic * points * byte_size(program.type_of(own).dtype);
}

bool is_cheap_addition(const LoopNest& nest, const LoopNest& grown) {
  const auto is_costly = [](const Op& op) {
    return op.kind == OpKind::Load || is_expensive(op.kind);
  };
  return grown.body.size() <= nest.body.size() + kMostRepeatedOperations &&
         std::ranges::count_if(grown.body, is_costly) <=
             std::ranges::count_if(nest.body, is_costly);
}

bool is_faster_in_packs(const Device& device, const LoopNest& reduction, const LoopNest& map) {
  // Shorter rows lie across the lanes, and longer ones hide the map.
  constexpr double kShortestRow = 13, kLongestRow = 64, kFewestRows = 1 << 10;
  if (!device.is_host() || !reduction.has_inner() || map.has_inner()) return false;
  const Expr rows = product(reduction.outer());
  const double length = nominal(product(reduction.inner()));
  return length >= kShortestRow && length <= kLongestRow && nominal(rows) >= kFewestRows &&
         product(map.extents) == rows && std::ranges::any_of(map.body, is_expensive, &Op::kind);
}

bool is_filter(const LoopNest& nest) {
  constexpr int kFewestTaps = 4;
  std::map<BufferId, int> taps;
  int most = 0, sums = 0;
  for (const Op& op : nest.body) {
    if (op.kind == OpKind::Load && op.mask != kNoOp && !op.index[0].mentions().loaded)
      most = std::max(most, ++taps[op.ref]);
    sums += op.kind == OpKind::Fma ||
                    (op.kind == OpKind::Reduce && nest.body[op.args[0]].kind == OpKind::Mul)
                ? 1
                : 0;
  }
  return most >= kFewestTaps && 2 * sums >= most;
}

Traffic traffic_by_buffer(const Program& program, const LoopNest& nest) {
  const std::vector<Placement> placements = place(nest);
  Traffic traffic;
  for (OpId id = 0; id < nest.body.size(); ++id) {
    const Op& op = nest.body[id];
    if (!op.accesses_memory()) continue;
    const double whole = nominal(program.type_of(op.ref).elements()) * byte_size(op.stored);
    traffic[op.ref] = std::min(traffic[op.ref] + nominal_bytes(nest, op, placements[id]), whole);
  }
  return traffic;
}

}  // namespace ferrite
