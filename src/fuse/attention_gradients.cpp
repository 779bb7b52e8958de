#include "fuse/attention_gradients.h"

#include <algorithm>

#include "fuse/attention_factors.h"
#include "fuse/kernel_size.h"
#include "fuse/score_expansion.h"
#include "ir/attention_nest.h"
#include "lower/index_checks.h"
#include "support/interrupt.h"

namespace ferrite {
namespace {

// A matmul whose left operand is a map of other matmuls' products.
struct ChainedMatmul {
  Step nest;
  std::set<int> needers;  // the positions of all steps but maps that need those products
};

// A weight is the exponential of a score less a statistic. An activation between two layers is not.
bool has_weights(const Body& body) {
  const std::vector<bool> follows = following_products(body);
  return std::ranges::any_of(body, [&](const Op& op) {
    return op.kind == OpKind::Exp && body[op.args[0]].kind == OpKind::Sub &&
           follows[body[op.args[0]].args[0]];
  });
}

class ChainMatcher {
 public:
  ChainMatcher(const DataFlow& flow, int position, const Options& options)
      : flow_(flow), program_(flow.program), position_(position), options_(options) {}

  std::optional<ChainedMatmul> match() {
    const Step& step = program_.steps[position_];
    const Matmul& last = *plain_matmul_of(step);
    const Tensor weights = flow_.batch(last.a), values = flow_.batch(last.b),
                 result = flow_.batch(last.result);
    if (nominal(weights.sizes[2]) < kFewestKeys || result.elements() == 0 ||
        !is_float(result.dtype) || (is_half(result.dtype) && !options_.upcast_to_fp32) ||
        flow_.map_of(weights.buffer) == nullptr) {
      return std::nullopt;
    }
    find_products(weights.buffer);
    ChainedMatmul made{{.device = step.device, .origins = step.origins}, {}};
    Expr depth = 0;
    DType type = result.dtype;
    for (const BufferId product : products_) {
      const Matmul& first = *flow_.matmul_of(product);
      const Tensor left = flow_.batch(first.a);
      if (!AttentionBuilder::takes(left.sizes[2], result.sizes[2]) ||
          computed(left.dtype) != computed(type) ||
          flow_.epochs[flow_.writers[product]] != flow_.epochs[position_] ||
          !follow(product, made.needers)) {
        return std::nullopt;
      }
      depth = max(depth, left.sizes[2]);
      if (!flow_.has_factors_of(first, result.dtype)) type = computed(type);
      made.nest.origins = united(made.nest.origins, program_.steps[flow_.writers[product]].origins);
    }
    if (products_.empty() || follows_product_.contains(values.buffer)) return std::nullopt;

    AttentionBuilder b(program_, flow_.maps, result.sizes, weights.sizes[2], depth, type);
    const Expr &z = b.axes()[0], &row = b.axes()[1];
    ScoreExpander expander(flow_, options_, position_, b, follows_product_, weights.elements());
    const OpId weight = expander.expanded(b.read(weights, {z, row, b.key_axis()}));
    if (weight == kNoOp || expander.contracts().size() > 2 || !has_weights(b.body()))
      return std::nullopt;
    b.store(result, {z, row, b.width_axis()},
            b.weigh(weight, b.read(values, {z, b.key_axis(), b.width_axis()})));
    made.nest.work = untagged(b.finish());
    made.nest.origins = united(made.nest.origins, expander.origins());
    const LoopNest& nest = made.nest.nest();
    const bool reads_scores =
        std::ranges::any_of(footprint_of(program_, made.nest).reads,
                            [&](BufferId id) { return follows_product_.contains(id); });
    if (reads_scores || !is_attention(nest) || size_of(nest).operations > kLargestKernel.operations)
      return std::nullopt;
    return made;
  }

 private:
  // The matmuls' results that the weights are a map of, and that are as large.
  void find_products(BufferId weights) {
    std::set<BufferId> waiting{weights};
    while (!waiting.empty()) {
      const BufferId buffer = waiting.extract(std::prev(waiting.end())).value();
      if (program_.type_of(buffer).elements() != program_.type_of(weights).elements()) continue;
      if (flow_.matmul_of(buffer) != nullptr) products_.insert(buffer);
      if (flow_.map_of(buffer) == nullptr) continue;
      const Footprint footprint = footprint_of(program_, program_.steps[flow_.maps[buffer]]);
      waiting.insert(footprint.reads.begin(), footprint.reads.end());
    }
  }

  // Notes the maps that are made from a product, and their other readers. False if one must exist.
  bool follow(BufferId product, std::set<int>& needers) {
    std::vector<BufferId> waiting{product};
    while (!waiting.empty()) {
      const BufferId buffer = waiting.back();
      waiting.pop_back();
      if (!follows_product_.insert(buffer).second) continue;
      if (flow_.is_returned[buffer] || program_.buffers[buffer].kept) return false;
      for (const int reader : flow_.readers[buffer]) {
        if (const BufferId made = program_.steps[reader].defines; made != kNoBuffer) {
          waiting.push_back(made);
        } else {
          needers.insert(reader);
        }
      }
    }
    return true;
  }

  const DataFlow& flow_;
  const Program& program_;
  int position_;
  const Options& options_;
  std::set<BufferId> products_, follows_product_;
};

bool may_be_tiled(const Program& program, const Step& step, const TargetInfo& target_info) {
  const Matmul* const matmul = plain_matmul_of(step);
  if (matmul == nullptr) return false;
  const Tensor &weights = program.values[matmul->a], &result = program.values[matmul->result];
  return weights.rank() > 1 && result.rank() > 1 &&
         target_info.tiles_attention(step.device, {result.dtype, weights.sizes[weights.rank() - 2],
                                                   weights.sizes.back(), result.sizes.back()});
}

}  // namespace

int generate_attention_gradients(Program& program, const Graph& graph,
                                 const TargetInfo& target_info) {
  std::optional<DataFlow> flow;
  std::map<int, ChainedMatmul> chains;
  for (int position = 0; position < program.steps.size(); ++position) {
    check_interrupt();
    const Step& step = program.steps[position];
    if (!may_be_tiled(program, step, target_info)) continue;
    if (!flow) flow.emplace(program, graph);
    std::optional<ChainedMatmul> chain = ChainMatcher(*flow, position, target_info.options).match();
    if (chain && target_info.takes(step.device, chain->nest.nest()))
      chains.emplace(position, std::move(*chain));
  }
  // Where a learned bias sums the scores' gradient, tensor cores can afford products for it alone.
  const auto is_of_a_backward = [&](const std::set<int>& needers) {
    return std::ranges::any_of(needers, [&](int other) {
      if (!chains.contains(other)) return false;
      const Step& step = chains.at(other).nest;
      return std::ranges::count(step.nest().body, OpKind::Contract, &Op::kind) > 1 &&
             target_info.streams_factors(step.device, step.nest());
    });
  };
  const auto leaves_scores_stored = [&](const auto& entry) {
    const std::set<int>& needers = entry.second.needers;
    return !std::ranges::all_of(needers, [&](int other) {
      return chains.contains(other) ||
             (program.steps[other].is_nest() && is_of_a_backward(needers));
    });
  };
  for (auto found = chains.end();
       (found = std::ranges::find_if(chains, leaves_scores_stored)) != chains.end();)
    chains.erase(found);
  for (auto& [position, chain] : chains) {
    if (flow && target_info.streams_factors(chain.nest.device, chain.nest.nest()))
      chain.nest.nest() = with_stored_factors(*flow, position, chain.nest.nest());
    program.buffers[footprint_of(program, chain.nest).writes.at(0)].computed = true;
    program.steps[position] = std::move(chain.nest);
  }
  if (!chains.empty()) remove_dead_work(program);
  return static_cast<int>(chains.size());
}

}  // namespace ferrite
