#include "fuse/norm_prologues.h"

#include <algorithm>
#include <deque>

#include "fuse/kernel_size.h"
#include "ir/contraction.h"
#include "support/interrupt.h"

namespace ferrite {
namespace {

// The store of a nest that fills a buffer row by row, from nothing but sums of each row.
const Op* store_of_norm(const LoopNest& nest) {
  const std::vector<OpId> writes = writes_of(nest.body);
  if (nest.rank() != nest.outer_rank + 1 || writes.size() != 1 || !nest.body.has(OpKind::Reduce))
    return nullptr;
  for (const Op& op : nest.body) {
    if (op.kind == OpKind::Scan || op.kind == OpKind::ColumnSum ||
        (op.kind == OpKind::Reduce && op.reducer() != Reducer::Sum)) {
      return nullptr;
    }
  }
  const Op& store = nest.body[writes[0]];
  const bool fills = store.kind == OpKind::Store && store.mask == kNoOp &&
                     store.index[0] == linearize(make_axes(nest.extents), nest.extents);
  return fills ? &store : nullptr;
}

// The norm's point that each activation loads, if over the inner axes they are one whole row. They
// are a strided view's, so it is enough that they are as many and not repeated.
std::optional<std::vector<Shape>> points_read(const LoopNest& matmul,
                                              const Contraction& contraction, const LoopNest& norm,
                                              BufferId buffer) {
  const auto terms = std::ssize(terms_of(matmul.body, contraction.dots[0]));
  if (std::ssize(contraction.activations) != terms ||
      product(matmul.inner()) * terms != norm.extents.back())
    return std::nullopt;
  std::vector<Shape> points;
  for (const OpId id : contraction.activations) {
    const Op& load = matmul.body[id];
    if (load.kind != OpKind::Load || load.ref != buffer || !load.inputs().empty())
      return std::nullopt;
    const Shape& point = points.emplace_back(delinearize(load.index[0], norm.extents));
    const std::span row = std::span(point).first(norm.outer_rank);
    const auto is_in_row = [&](const Expr& at) {
      return (at.mentions().axes & matmul.inner_mask()) == 0;
    };
    if (!std::ranges::all_of(row, is_in_row) ||
        !std::equal(row.begin(), row.end(), points[0].begin()) ||
        (point.back().mentions().axes & matmul.inner_mask()) != matmul.inner_mask()) {
      return std::nullopt;
    }
  }
  return points;
}

// The norm's values at `points`. Each step of the inner axes adds all of them to a sum.
std::vector<OpId> copy_norm(const LoopNest& norm, OpId value, const std::vector<Shape>& points,
                            Body& to) {
  std::deque<Copier> copiers;
  for (const Shape& point : points) copiers.emplace_back(norm.body, point);
  for (OpId id = 0; id < norm.body.size(); ++id) {
    if (norm.body[id].kind != OpKind::Reduce) continue;
    Op reduce = norm.body[id];
    for (Copier& copier : copiers) {
      const OpId term = copier.copy(norm.body[id].args[0], to);
      reduce.args[0] = &copier == &copiers[0] ? term : to.apply(OpKind::Add, reduce.args[0], term);
    }
    const OpId sum = to.add(std::move(reduce));
    for (Copier& copier : copiers) copier.bind(id, sum);
  }
  std::vector<OpId> values;
  for (Copier& copier : copiers) values.push_back(copier.copy(value, to));
  return values;
}

std::optional<LoopNest> with_norm(const LoopNest& matmul, const Contraction& contraction,
                                  const LoopNest& norm) {
  const Op* const store = store_of_norm(norm);
  // Staging rounds the activations to the Dots' type, as the store did.
  if (store == nullptr || store->stored != matmul.body[contraction.dots[0]].stored)
    return std::nullopt;
  const auto points = points_read(matmul, contraction, norm, store->ref);
  if (!points) return std::nullopt;
  LoopNest both{matmul.extents, matmul.outer_rank, {}};
  const std::vector<OpId> values = copy_norm(norm, store->args[0], *points, both.body);
  Copier copier(matmul.body, matmul.axes());
  for (size_t i = 0; i < values.size(); ++i) copier.bind(contraction.activations[i], values[i]);
  for (const OpId write : writes_of(matmul.body)) copier.copy(write, both.body);
  const auto is_unstored = [&](const Op& op) {
    return op.accesses_memory() && op.ref == store->ref;
  };
  if (std::ranges::any_of(both.body, is_unstored) || is_too_large(both, matmul))
    return std::nullopt;
  return both;
}

}  // namespace

int attach_norm_prologues(Program& program, const TargetInfo& target_info) {
  std::vector<int> users(program.buffers.size());
  for (const Step& step : program.steps) {
    for (const BufferId id : footprint_of(program, step).reads) ++users[id];
  }
  const std::vector<bool> escapes = escaping_buffers(program);
  const auto try_attaching = [&](const Step& norm, Step& step) {
    if (!norm.is_nest() || !step.is_nest() || norm.mutates || step.mutates ||
        norm.device != step.device)
      return false;
    const std::optional<Contraction> contraction = Contraction::of(step.nest());
    if (!contraction) return false;
    const std::vector<BufferId> written = footprint_of(program, norm).writes;
    if (written.size() != 1 || users[written[0]] != 1 || escapes[written[0]] ||
        program.buffers[written[0]].kept)
      return false;
    std::optional<LoopNest> both = with_norm(step.nest(), *contraction, norm.nest());
    if (!both || !target_info.stages_activations(step.device, *both)) return false;
    step.nest() = std::move(*both);
    step.origins = united(step.origins, norm.origins);
    return true;
  };
  std::vector<Step> steps;
  for (Step& step : program.steps) {
    check_interrupt();
    if (!steps.empty() && try_attaching(steps.back(), step)) steps.pop_back();
    steps.push_back(std::move(step));
  }
  const auto attached = static_cast<int>(program.steps.size() - steps.size());
  program.steps = std::move(steps);
  return attached;
}

}  // namespace ferrite
