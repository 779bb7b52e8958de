#include "fuse/shared_loads.h"

#include <algorithm>
#include <set>

namespace ferrite {
namespace {

// The conditions that a mask joins with `and`.
std::set<OpId> conditions_of(const Body& body, OpId mask) {
  std::set<OpId> conditions;
  for (std::set<OpId> open{mask}; !open.empty();) {
    const OpId id = open.extract(std::prev(open.end())).value();
    if (id == kNoOp) continue;
    if (body[id].kind == OpKind::And) {
      open.insert({body[id].args[0], body[id].args[1]});
    } else {
      conditions.insert(id);
    }
  }
  return conditions;
}

// By operation: the load that stands for it, or kNoOp.
std::vector<OpId> stand_ins_of(const Body& body) {
  std::unordered_map<Expr, std::vector<OpId>, ExprHash> by_offset;
  for (OpId id = 0; id < body.size(); ++id) {
    if (body[id].kind == OpKind::Load) by_offset[body[id].index[0]].push_back(id);
  }
  std::vector<OpId> stand_ins(body.size(), kNoOp);
  for (const auto& [offset, loads] : by_offset) {
    for (const OpId load : loads) {
      if (loads.size() == 1 || body[load].mask == kNoOp) continue;
      std::set<OpId> fewest = conditions_of(body, body[load].mask);
      for (const OpId other : loads) {
        if (body[other].ref != body[load].ref || body[other].stored != body[load].stored) continue;
        std::set<OpId> conditions = conditions_of(body, body[other].mask);
        const bool is_simpler = conditions.size() < fewest.size() || other < load;
        if (!is_simpler || !std::ranges::includes(fewest, conditions)) continue;
        if (stand_ins[load] != kNoOp && conditions.size() == fewest.size()) continue;
        fewest = std::move(conditions);
        stand_ins[load] = other;
      }
    }
  }
  return stand_ins;
}

}  // namespace

LoopNest with_shared_loads(LoopNest nest) {
  const std::vector<OpId> stand_ins = stand_ins_of(nest.body);
  if (std::ranges::count(stand_ins, kNoOp) == nest.body.size()) return nest;
  LoopNest result{nest.extents, nest.outer_rank, {}};
  Copier copier(nest.body, nest.axes());
  for (OpId id = 0; id < nest.body.size(); ++id) {
    if (copier[id] != kNoOp) continue;
    copier.bind(id, stand_ins[id] != kNoOp ? copier.copy(stand_ins[id], result.body)
                                           : result.body.add(copier.translate(id)));
  }
  return pruned(std::move(result));
}

}  // namespace ferrite
