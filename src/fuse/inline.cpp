#include "fuse/inline.h"

#include <map>

#include "fuse/heuristics.h"
#include "fuse/one_hot.h"
#include "fuse/rounding.h"
#include "graph/layout.h"
#include "lower/index_checks.h"
#include "sym/bounds.h"

namespace ferrite {
namespace {

// A buffer this much smaller than the tensor being read stays in cache.
constexpr double kSmallShare = 1.0 / 8;

class Inliner {
 public:
  explicit Inliner(Program& program)
      : program_(program),
        must_exist_(escaping_buffers(program)),
        demands_(program.buffers.size()),
        definitions_(program.buffers.size()) {}

  void run() {
    survey();
    std::vector<Step> kept;
    for (Step& step : program_.steps) {
      if (!step.call) expand(step);
      const BufferId buffer = step.defines;
      if (buffer != kNoBuffer && !must_exist_[buffer] &&
          is_worth_inlining(program_, step.nest, demands_[buffer])) {
        definitions_[buffer] = std::move(step);
      } else {
        kept.push_back(std::move(step));
      }
    }
    program_.steps = std::move(kept);
    remove_dead_work(program_);
  }

 private:
  // A map cannot be put off past a mutation, which might change what it reads.
  void survey() {
    std::vector<int> defined_in(program_.buffers.size());
    int epoch = 0;
    for (const Step& step : program_.steps) {
      if (step.mutates) {
        ++epoch;
        for (const BufferId id : footprint_of(program_, step).writes) must_exist_[id] = true;
      }
      if (step.defines != kNoBuffer) defined_in[step.defines] = epoch;
      std::map<BufferId, int> reads;
      for (const Op& op : step.nest.body) {
        if (op.kind == OpKind::Read) ++reads[op.ref];
      }
      for (const auto& [buffer, count] : reads) {
        demands_[buffer].push_back({nominal(product(step.nest.extents)), count});
        if (defined_in[buffer] != epoch) must_exist_[buffer] = true;
      }
    }
  }

  void expand(Step& step) {
    LoopNest result{step.nest.extents, step.nest.outer_rank, {}};
    Copier copier(step.nest.body, step.nest.axes());
    for (OpId id = 0; id < step.nest.body.size(); ++id) {
      Op op = copier.translate(id);
      if (op.kind == OpKind::Read) {
        if (const std::optional<Step>& definition = definitions_[op.ref]) {
          copier.bind(id, paste(definition->nest, op, result.body));
          step.origins = united(step.origins, definition->origins);
          continue;
        }
        op.kind = OpKind::Load;
        op.index = {op.index.back()};
      }
      copier.bind(id, result.body.add(std::move(op)));
    }
    step.nest = without_one_hot_sums(pruned(result));
  }

  // The definition's value at the Read's coordinates, under its mask.
  OpId paste(const LoopNest& definition, const Op& read, Body& body) const {
    Copier copier(definition.body, {read.index.begin(), read.index.end() - 1});
    OpId value = kNoOp;
    for (OpId id = 0; id < definition.body.size(); ++id) {
      Op op = copier.translate(id);
      if (op.writes()) {
        value = op.args[0];
        continue;
      }
      if (read.mask != kNoOp && needs_mask(op, read)) op.mask = body.both(op.mask, read.mask);
      copier.bind(id, body.add(std::move(op)));
    }
    if (program_.buffers[read.ref].rounds) value = as_stored(body, value, read.stored);
    return after_checks(body, value, read.index);
  }

  // A parameter that is safe to load anyway is then loaded once, not once under each mask.
  bool needs_mask(const Op& op, const Op& read) const {
    if (op.kind != OpKind::Load) {
      return op.kind == OpKind::CheckIndex || op.kind == OpKind::CheckDivisor;
    }
    const TensorType& source = program_.type_of(op.ref);
    const Expr elements = source.elements();
    return !is_dense(source) ||
           nominal(elements) > kSmallShare * nominal(program_.type_of(read.ref).elements()) ||
           !is_nonnegative(op.index[0]) || !is_at_most(op.index[0] + 1, elements);
  }

  Program& program_;
  std::vector<bool> must_exist_;
  std::vector<std::vector<Demand>> demands_;
  std::vector<std::optional<Step>> definitions_;
};

}  // namespace

void inline_maps(Program& program) { Inliner(program).run(); }

}  // namespace ferrite
