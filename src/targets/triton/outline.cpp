#include "targets/triton/outline.h"

#include <algorithm>

#include "codegen/nest_part.h"

namespace ferrite::triton {
namespace {

using Kind = Statement::Kind;

// A write that is not atomic need not be repeated along axes that it does not vary with.
std::vector<uint64_t> varying_axes(const LoopNest& nest, const std::vector<Placement>& placements) {
  std::vector<uint64_t> varying(nest.body.size());
  for (OpId id = 0; id < nest.body.size(); ++id) {
    const Op& op = nest.body[id];
    varying[id] = placements[id].axes;
    if (is_reduction(op)) continue;
    for (const OpId input : op.inputs()) varying[id] |= varying[input];
    if (!op.is_atomic()) continue;
    if (placements[id].level != Level::Column) varying[id] |= nest.outer_mask();
    if (placements[id].level != Level::Row) varying[id] |= nest.inner_mask();
  }
  return varying;
}

class Sequencer {
 public:
  explicit Sequencer(Outline& outline)
      : outline_(outline), nest_(outline.nest), body_(nest_.body), done_(body_.size()) {
    for (const Placement& place : outline.placements) last_pass_ = std::max(last_pass_, place.pass);
  }

  void run() {
    const std::vector<OpId> sums = where([&](OpId id) { return is(id, OpKind::ColumnSum); });
    if (loops(nest_.outer_mask())) {
      compute(where([&](OpId id) {
        return !body_[id].writes() && level(id) != Level::Column && pass(id) == 0 &&
               !loops(outline_.varying[id]);
      }));
    }
    add(Kind::Start, sums);
    within(nest_.outer_mask(), [&] {
      // A GPU's compiler does not move a load up past a reduction's barrier.
      if (outline_.description.family == Family::Stock && !loops(nest_.inner_mask())) {
        compute(where([&](OpId id) {
          return is(id, OpKind::Load) && level(id) != Level::Column && pass(id) == 0;
        }));
      }
      for (int number = 0; number <= last_pass_; ++number) sweep(number);
      write(writes_at(Level::Row));
    });
    finish(sums);
    within(writes_at(Level::Column).empty() ? 0 : nest_.inner_mask(),
           [&] { write(writes_at(Level::Column)); });
  }

 private:
  bool is(OpId id, OpKind kind) const { return body_[id].kind == kind; }
  Level level(OpId id) const { return outline_.placements[id].level; }
  int pass(OpId id) const { return outline_.placements[id].pass; }
  bool loops(uint64_t axes) const { return (outline_.mapping.looped & axes) != 0; }
  std::vector<OpId> where(const std::function<bool(OpId)>& holds) const {
    return ops_where(body_, holds);
  }
  std::vector<OpId> writes_at(Level wanted) const {
    return where([&](OpId id) { return body_[id].writes() && level(id) == wanted; });
  }

  void add(Kind kind, const std::vector<OpId>& ids) {
    for (const OpId id : ids) outline_.statements.push_back({kind, id});
  }

  void finish(const std::vector<OpId>& reductions) {
    add(Kind::Finish, reductions);
    for (const OpId id : reductions) done_[id] = true;
  }

  std::vector<OpId> missing_for(const std::vector<OpId>& roots) const {
    const std::vector<bool> needed = needed_by(body_, roots, [&](OpId id) { return done_[id]; });
    return where([&](OpId id) { return needed[id] && !done_[id]; });
  }

  std::vector<OpId> inputs_of(const std::vector<OpId>& ids) const {
    std::vector<OpId> all;
    for (const OpId id : ids) std::ranges::copy(body_[id].inputs(), std::back_inserter(all));
    return all;
  }

  void compute(const std::vector<OpId>& roots) {
    const std::vector<OpId> missing = missing_for(roots);
    add(Kind::Compute, missing);
    for (const OpId id : missing) done_[id] = true;
  }

  // A buffer's loads mean its value before the store.
  void write(const std::vector<OpId>& writes) {
    for (const OpId id : writes) {
      if (is_updated_in_place(body_, body_[id])) {
        compute(where([&](OpId load) {
          return is(load, OpKind::Load) && body_[load].ref == body_[id].ref &&
                 (level(load) == Level::Row || level(id) != Level::Row);
        }));
      }
      compute({id});
    }
  }

  void within(uint64_t axes, const std::function<void()>& inside) {
    std::vector<int> opened;
    for (int axis = 0; axis < nest_.rank(); ++axis) {
      if (loops(axes & uint64_t{1} << axis)) opened.push_back(axis);
    }
    const std::vector<bool> before = done_;
    add(Kind::Open, opened);
    inside();
    std::ranges::reverse(opened);
    add(Kind::Close, opened);
    if (!opened.empty()) done_ = before;
  }

  void sweep(int number) {
    const std::vector<OpId> reduces =
        where([&](OpId id) { return is(id, OpKind::Reduce) && pass(id) == number + 1; });
    const std::vector<OpId> sums =
        where([&](OpId id) { return is(id, OpKind::ColumnSum) && pass(id) == number; });
    std::vector<OpId> writes = writes_at(Level::Element);
    std::erase_if(writes, [&](OpId id) {
      return number != (is_updated_in_place(body_, body_[id]) ? last_pass_ : pass(id));
    });
    if (reduces.empty() && sums.empty() && writes.empty()) return;

    const bool spans_a_loop = loops(nest_.inner_mask());
    if (spans_a_loop) {
      std::vector<OpId> roots = inputs_of(reduces);
      roots.insert(roots.end(), writes.begin(), writes.end());
      for (const OpId id : missing_for(roots)) {
        if (level(id) == Level::Row) compute({id});
        if (is(id, OpKind::Scan)) add(Kind::Start, {id});
      }
      add(Kind::Start, reduces);
    }
    const auto accumulate = [&](const std::vector<OpId>& reductions) {
      for (const OpId id : reductions) {
        compute(inputs_of({id}));
        add(Kind::Accumulate, {id});
      }
    };
    within(nest_.inner_mask(), [&] {
      spans_a_loop ? accumulate(reduces) : compute(reduces);
      accumulate(sums);
      write(writes);
    });
    if (spans_a_loop) finish(reduces);
  }

  Outline& outline_;
  const LoopNest& nest_;
  const Body& body_;
  std::vector<bool> done_;  // in scope
  int last_pass_ = 0;
};

}  // namespace

Outline::Outline(const LoopNest& nest, const Mapping& mapping, const Description& description)
    : nest(nest),
      mapping(mapping),
      description(description),
      placements(place(nest)),
      varying(varying_axes(nest, placements)) {
  Sequencer(*this).run();
}

uint64_t Outline::across(OpId id) const {
  return nest.body[id].kind == OpKind::ColumnSum ? nest.outer_mask() : nest.inner_mask();
}

// Reducing each tile costs a GPU a barrier. On an NPU it spares the buffer several tiles.
bool Outline::accumulates_tiles(OpId id) const {
  const Op& op = nest.body[id];
  if (op.kind != OpKind::Reduce) return op.kind == OpKind::ColumnSum;
  return description.family == Family::Stock || state_size(op.reducer()) == 1;
}

bool is_reduction(const Op& op) {
  return op.kind == OpKind::Reduce || op.kind == OpKind::ColumnSum;
}

bool is_updated_in_place(const Body& body, const Op& access) {
  return std::ranges::any_of(body, [&](const Op& other) {
    return other.accesses_memory() && other.ref == access.ref && other.writes() != access.writes();
  });
}

}  // namespace ferrite::triton
