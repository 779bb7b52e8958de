#include "targets/cuda/emit/strip.h"

#include <algorithm>
#include <utility>

#include "targets/cuda/emit/pack_loop.h"

namespace ferrite::cuda {

void Strip::enclose_in(Strip& outer) {
  outer_ = &outer;
  points_.present = all_of({outer.points_.present, points_.present});
}

std::string Strip::subscripts(bool by_lane) const {
  return cat(points_.packs > 1 ? "[u]" : "", by_lane ? "[l]" : "");
}

std::string Strip::bounds(bool by_lane) const {
  return cat(points_.packs > 1 ? cat("[", points_.packs, "]") : "",
             by_lane ? cat("[", points_.packing.lanes(), "]") : "");
}

std::string Strip::value(OpId id) const {
  return kernel_.body[id].kind == OpKind::Constant ? literal(kernel_.body[id]) : kept_.at(id);
}

bool Strip::owns(OpId id) const {
  return outer_ == nullptr || (kernel_.placements[id].axes & points_.own_axes) != 0;
}

std::vector<bool> Strip::work_for(const std::vector<OpId>& roots) const {
  const Body& body = kernel_.body;
  std::vector<OpId> seeds;
  for (const OpId root : roots) {
    const bool accumulates = PackLoop::accumulates(body[root]) && !kept_.contains(root);
    for (const OpId id : accumulates ? body[root].inputs() : std::vector{root}) seeds.push_back(id);
  }
  std::vector<bool> work =
      needed_by(body, seeds, [&](OpId id) { return kept_.contains(id) || !owns(id); });
  for (OpId id = 0; id < body.size(); ++id) {
    if (kept_.contains(id) || body[id].kind == OpKind::Constant) work[id] = false;
  }
  return work;
}

void Strip::borrow(const std::vector<OpId>& roots) {
  const std::vector<bool> work = work_for(roots);
  std::vector<OpId> wanted;
  for (OpId id = 0; id < kernel_.body.size(); ++id) {
    if (work[id] && !owns(id) && !outer_->kept_.contains(id)) wanted.push_back(id);
  }
  if (!wanted.empty()) outer_->run(wanted);
}

bool Strip::is_staged(OpId id) const {
  const Op& op = kernel_.body[id];
  if (op.kind != OpKind::Load) return op.kind == OpKind::Scan || op.is_atomic();
  // A codebook's entries are in the cache, and would fill the registers.
  if (points_.is_streamed && points_.packing.has_varying_loads(op.index[0])) return false;
  return !points_.reloads_shared || (kernel_.placements[id].axes & kernel_.nest.outer_mask()) != 0;
}

void Strip::fetch(const std::vector<OpId>& roots) {
  const Body& body = kernel_.body;
  while (true) {
    const std::vector<bool> work = work_for(roots);
    std::vector<bool> pending(body.size());  // not to be had before the next round is over
    std::vector<bool> read(body.size());
    for (OpId id = 0; id < body.size(); ++id) {
      if (!work[id] || !owns(id)) continue;
      for (const OpId input : body[id].inputs()) read[input] = true;
    }
    std::vector<OpId> round;
    for (OpId id = 0; id < body.size(); ++id) {
      if (!work[id] || !owns(id)) continue;
      const std::vector<OpId> inputs = body[id].inputs();
      pending[id] = std::any_of(inputs.begin(), inputs.end(), [&](OpId in) { return pending[in]; });
      if (pending[id] || !is_staged(id) || (body[id].writes() && !read[id])) continue;
      pending[id] = true;
      round.push_back(id);
    }
    if (round.empty()) return;
    std::erase_if(round, [&](OpId id) {
      const bool crosses = points_.across && points_.across->is_wide(id) &&
                           !points_.packing.is_wide(id) && index_tests_of(body, body[id]) &&
                           points_.packing.takes_each_lane(id);
      if (crosses) PackLoop(*this).load_across(id);
      return crosses;
    });
    borrow(round);
    PackLoop(*this).write(round, "");
  }
}

void Strip::fetch_if(const std::string& condition, const std::vector<OpId>& roots) {
  const std::string present = std::exchange(points_.present, all_of({condition, points_.present}));
  fetch(roots);
  points_.present = present;
}

void Strip::prefetch_if(const std::string& condition, const std::vector<OpId>& loads) const {
  Strip strip = *this;
  strip.points_.present = all_of({condition, points_.present});
  PackLoop(strip).prefetch(loads);
}

void Strip::skip_unless(OpId mask) {
  if (kernel_.body[mask].kind == OpKind::Constant) return;
  run({mask});
  const std::string tests = cat("tests", points_.suffix);
  kernel_.out.line("bool ", tests, "[", points_.packs, "];");
  kernel_.out.line("UNROLL for (int u = 0; u < ", points_.packs, "; ++u) ", tests,
                   "[u] = ", kept_.at(mask), ";");
  points_.present = all_of({points_.present, cat("any_of(", tests, ")")});
}

void Strip::run(const std::vector<OpId>& roots, const std::string& writer) {
  fetch(roots);
  std::vector<OpId> rest = roots;
  std::erase_if(rest, [&](OpId id) { return kept_.contains(id); });
  borrow(rest);
  PackLoop(*this).write(rest, writer);
}

void Strip::conceal_loads(bool firmly) {
  const char* end = firmly ? ", true);" : ", false);";
  for (const std::string& name : packs_loaded_) {
    kernel_.out.line(points_.packs > 1
                         ? cat("UNROLL for (auto& pack : ", name, ") conceal(pack", end)
                         : cat("conceal(", name, end));
  }
}

}  // namespace ferrite::cuda
