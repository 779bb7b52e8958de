#include "fuse/epilogues.h"

#include <algorithm>

#include "fuse/live_memory.h"
#include "fuse/merge.h"
#include "fuse/rounding.h"
#include "ir/layout.h"

namespace ferrite {
namespace {

bool share_a_buffer(const std::vector<BufferId>& a, const std::vector<BufferId>& b) {
  return std::ranges::find_first_of(a, b) != a.end();
}

std::vector<int> reader_counts(const Program& program) {
  std::vector<int> counts(program.buffers.size());
  for (const Step& step : program.steps) {
    for (const BufferId id : footprint_of(program, step).reads) ++counts[id];
  }
  for (const ValueId id : references_in(program.outputs)) ++counts[program.values[id].buffer];
  return counts;
}

}  // namespace

std::optional<Tensor> bias_epilogue_of(const Program& program, const Typed<Matmul>& step) {
  const Matmul& matmul = step.operation;
  if (!step.epilogue || matmul.kind != Matmul::Kind::Plain || matmul.bias != kNoValue) return {};
  const Tensor& product = program.values[matmul.result];
  const LoopNest& nest = *step.epilogue;
  const Body& body = nest.body;
  constexpr int kLoadsAddAndStore = 4;
  if (product.rank() != 2 || !is_float(product.dtype) || nest.extents != product.sizes ||
      nest.has_inner() || body.size() != kLoadsAddAndStore ||
      !same_layout(product, {.sizes = product.sizes, .strides = {product.sizes[1], 1}})) {
    return std::nullopt;
  }
  const std::vector<Expr> axes = nest.axes();
  const Expr element = axes[0] * product.sizes[1] + axes[1];
  const auto is_access = [&](const Op& op, OpKind kind) {
    return op.kind == kind && op.mask == kNoOp && op.stored == product.dtype;
  };
  const Op& store = body[body.size() - 1];
  if (!is_access(store, OpKind::Store) || store.index[0] != element) return std::nullopt;
  const Op& sum = body[store.args[0]];
  if (sum.kind != OpKind::Add) return std::nullopt;
  for (const int side : {0, 1}) {
    const Op &accumulator = body[sum.args[side]], &bias = body[sum.args[1 - side]];
    if (!is_access(accumulator, OpKind::Load) || !is_access(bias, OpKind::Load)) continue;
    const Expr offset = bias.index[0] - axes[1];
    if (accumulator.ref == product.buffer && accumulator.index[0] == element &&
        bias.ref != product.buffer && offset.is_size()) {
      return Tensor{{product.dtype, product.device, {product.sizes[1]}, {1}, offset}, bias.ref};
    }
  }
  return std::nullopt;
}

bool try_attaching_bias(const Program& program, const Options& options, Step& step,
                        const Step& next) {
  auto* const matmul = std::get_if<Typed<Matmul>>(&step.work);
  if (matmul == nullptr || matmul->epilogue || !next.is_nest() || next.mutates) return false;
  const Tensor& product = program.values[matmul->operation.result];
  // A fused product is not rounded to its own type.
  if (is_half(product.dtype) && !options.upcast_to_fp32) return false;
  matmul->epilogue = next.nest();
  const std::vector<BufferId> results = footprint_of(program, next).writes;
  if (bias_epilogue_of(program, *matmul) && is_dense(program.type_of(results[0])) &&
      program.type_of(results[0]).elements() == product.elements()) {
    step.origins = united(step.origins, next.origins);
    return true;
  }
  matmul->epilogue.reset();
  return false;
}

int attach_epilogues(Program& program, const Options& options) {
  const std::vector<int> readers = reader_counts(program);
  const auto try_attaching = [&](Step& step, const Step& next) {
    const auto* const matmul = std::get_if<Typed<Matmul>>(&step.work);
    return matmul != nullptr && readers[program.values[matmul->operation.result].buffer] == 1 &&
           try_attaching_bias(program, options, step, next);
  };
  std::vector<Step> steps;
  for (Step& step : program.steps) {
    if (steps.empty() || !try_attaching(steps.back(), step)) steps.push_back(std::move(step));
  }
  const auto attached = static_cast<int>(program.steps.size() - steps.size());
  program.steps = std::move(steps);
  return attached;
}

EpilogueMerger::EpilogueMerger(const Program& program)
    : program_(program), users_(program.buffers.size()) {
  for (const Step& step : program.steps) {
    for (const BufferId id : buffers_of(footprint_of(program, step))) ++users_[id];
  }
  for (const ValueId id : references_in(program.outputs)) ++users_[program.values[id].buffer];
}

// The first step that reads a result, if it is a map that can move up to `position`; else -1.
int EpilogueMerger::reader_of(int position, const std::vector<BufferId>& results) const {
  const std::vector<Step>& steps = program_.steps;
  Footprint between;
  for (int next = position + 1; next < steps.size() && next <= position + kFarthestEpilogue;
       ++next) {
    const Step& step = steps[next];
    if (step.mutates || (!step.is_nest() && step.typed() == nullptr)) break;
    const Footprint own = footprint_of(program_, step);
    if (share_a_buffer(own.reads, results)) {
      const bool is_map = step.is_nest() && !step.nest().has_inner() && !step.scatters &&
                          step.device == steps[position].device;
      const bool is_tied = share_a_buffer(between.writes, own.reads) ||
                           share_a_buffer(buffers_of(between), own.writes);
      return is_map && !is_tied && !share_a_buffer(own.reads, own.writes) ? next : -1;
    }
    between = {united(between.reads, own.reads), united(between.writes, own.writes)};
  }
  return -1;
}

std::optional<std::pair<int, LoopNest>> EpilogueMerger::merged(int position,
                                                               const LoopNest& host) const {
  const int reader = reader_of(position, footprint_of(program_, program_.steps[position]).writes);
  if (reader < 0) return std::nullopt;
  std::optional<LoopNest> both = merge(program_, host, program_.steps[reader].nest()).nest;
  if (both) both = finished(*both, std::array{position, reader});
  return both ? std::optional(std::pair{reader, *both}) : std::nullopt;
}

std::optional<LoopNest> EpilogueMerger::finished(const LoopNest& both,
                                                 std::span<const int> positions,
                                                 const std::vector<BufferId>& still_read) const {
  const std::vector<Placement> placements = place(both);
  for (const OpId write : writes_of(both.body)) {
    if (placements[write].level != Level::Row) return std::nullopt;
  }
  std::vector<BufferId> results;
  for (const int position : positions.first(positions.size() - 1))
    results = united(results, footprint_of(program_, program_.steps[position]).writes);
  const std::vector<BufferId> read = footprint_of(program_, program_.steps[positions.back()]).reads;
  std::erase_if(results, [&](BufferId id) {
    return users_[id] > 2 || program_.buffers[id].kept || !std::ranges::binary_search(read, id) ||
           std::ranges::count(still_read, id) > 0;
  });
  return with_final_roundings(without_stores(both, results));
}

int attach_attention_epilogues(Program& program, const TargetInfo& target_info) {
  std::vector<Step>& steps = program.steps;
  std::optional<EpilogueMerger> merger;
  int attached = 0;
  for (int position = 0; position < steps.size(); ++position) {
    Step& step = steps[position];
    if (!step.is_nest() || !is_attention(step.nest()) ||
        !(target_info.is_tiled(step.device) ||
          target_info.streams_factors(step.device, step.nest()))) {
      continue;
    }
    if (!merger) merger.emplace(program);
    const auto both = merger->merged(position, step.nest());
    if (!both || !target_info.takes(step.device, both->second)) continue;
    step.nest() = both->second;
    step.origins = united(step.origins, steps[both->first].origins);
    steps.erase(steps.begin() + both->first);
    ++attached;
  }
  return attached;
}

void detach_unfusable(Program& program) {
  std::vector<Step> steps;
  for (Step& step : program.steps) {
    TypedCall* const typed = step.typed();
    const auto* matmul = std::get_if<Typed<Matmul>>(&step.work);
    std::optional<LoopNest> before, after;
    if (typed != nullptr) {
      if (!typed->generated) before.swap(typed->prologue);
      if (matmul == nullptr || !bias_epilogue_of(program, *matmul)) after.swap(typed->epilogue);
    }
    const Step part{.device = step.device, .origins = step.origins};
    if (before) steps.emplace_back(part).work = std::move(*before);
    steps.push_back(std::move(step));
    if (after) steps.emplace_back(part).work = std::move(*after);
  }
  program.steps = std::move(steps);
}

}  // namespace ferrite
