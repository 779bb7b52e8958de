#include "codegen/operand_packing.h"

#include <algorithm>

#include "codegen/access.h"
#include "ir/axes.h"
#include "ir/contraction.h"

namespace ferrite {
namespace {

constexpr double kLeastReuse = 32;
constexpr double kFewestPoints = 1 << 16;  // that repay another launch

constexpr double kShortRun = 64;

// The last values that follow from a costly operation before they meet the pack axis. A short run
// would wait for each, one at a time, where a launch of their own takes them in packs.
std::vector<bool> costly_scalars(const LoopNest& nest, const std::vector<Placement>& placements,
                                 int axis) {
  const Body& body = nest.body;
  std::vector<bool> found(body.size()), is_movable(body.size()), is_costly(body.size());
  if (axis < 1 || !nest.extents[axis].is_constant() || nominal(nest.extents[axis]) > kShortRun)
    return found;
  const std::vector<OpId> writes = writes_of(body);
  for (OpId id = 0; id < body.size(); ++id) {
    const Op& op = body[id];
    const std::vector<OpId> inputs = op.inputs();
    const bool is_packed = ((placements[id].axes >> axis) & 1) != 0;
    is_movable[id] = !is_packed && placements[id].pass == 0 && !op.writes() && !op.is_check() &&
                     !is_overwritten(body, id, writes) &&
                     std::ranges::all_of(inputs, [&](OpId input) { return is_movable[input]; });
    is_costly[id] = is_expensive(op.kind) ||
                    std::ranges::any_of(inputs, [&](OpId input) { return is_costly[input]; });
    for (const OpId input : inputs) {
      const bool changes_with_each_run = ((placements[input].axes >> (axis - 1)) & 1) != 0;
      if (is_packed && is_movable[input] && is_costly[input] && changes_with_each_run &&
          is_float(body[input].dtype))
        found[input] = true;
    }
  }
  return found;
}

}  // namespace

std::vector<OpId> operands_to_pack(const LoopNest& nest, Skeleton skeleton) {
  if (const std::optional<Contraction> contraction = Contraction::of(nest))
    return contraction->activations;
  const double points = nominal(product(nest.extents));
  if (points < kFewestPoints) return {};
  const std::vector<Placement> placements = place(nest);
  const std::vector<OpId> writes = writes_of(nest.body);
  const int axis = pack_axis(nest, skeleton);
  const std::vector<bool> is_costly = costly_scalars(nest, placements, axis);
  return ops_where(nest.body, [&](OpId id) {
    if (is_costly[id]) return true;
    const Op& op = nest.body[id];
    return op.kind == OpKind::Load && op.inputs().empty() && op.dtype != DType::Bool &&
           walk_of(op, axis, placements) == Walk::Scattered &&
           !is_overwritten(nest.body, id, writes) &&
           nominal(points_of(nest, placements[id].axes)) * kLeastReuse <= points;
  });
}

PackedOperands pack_operands(const LoopNest& nest, Skeleton skeleton, Workspaces& workspaces) {
  const std::vector<Placement> placements = place(nest);
  std::map<uint64_t, std::vector<OpId>> by_axes;
  for (const OpId id : operands_to_pack(nest, skeleton)) by_axes[placements[id].axes].push_back(id);
  std::vector<LoopNest> packings;
  std::map<OpId, Spill> spills;
  for (const auto& [used, operands] : by_axes) {
    const uint64_t packed = used & uint64_t{1} << pack_axis(nest, skeleton);
    std::vector<Expr> order = axes_in(nest, used & ~packed);
    if (packed != 0) order.push_back(axes_in(nest, packed)[0]);
    LoopNest shape{nest.extents, nest.rank(), {}};
    for (int axis = 0; axis < nest.rank(); ++axis) {
      // An empty nest reads nothing.
      if (((used >> axis) & 1) == 0) shape.extents[axis] = min(nest.extents[axis], 1);
    }
    NestPart packing(nest, shape, shape.axes());
    packing.copy(operands);
    for (const OpId id : operands) {
      spills[id] = workspaces.add(nest.body[id].dtype, order);
      packing.store(spills[id], packing[id]);
    }
    packings.push_back(packing.nest());
  }
  NestPart rest(nest, shape_of(nest), nest.axes());
  rest.copy(
      writes_of(nest.body), [&](OpId id) { return spills.contains(id); },
      [&](OpId id) { return rest.load(spills[id]); });
  return {std::move(packings), rest.nest()};
}

}  // namespace ferrite
