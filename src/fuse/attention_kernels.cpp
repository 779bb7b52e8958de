#include "fuse/attention_kernels.h"

#include <algorithm>
#include <map>
#include <ranges>
#include <set>
#include <utility>

#include "fuse/attention_builder.h"
#include "fuse/attention_call.h"
#include "fuse/attention_factors.h"
#include "fuse/kernel_size.h"
#include "fuse/score_expansion.h"
#include "ir/coverage.h"
#include "ir/layout.h"
#include "lower/index_checks.h"
#include "support/error.h"
#include "support/interrupt.h"
#include "sym/interval.h"

namespace ferrite {
namespace {

// Tries to take one matmul for the second product of attention, and works back from it.
class AttentionMatcher {
 public:
  AttentionMatcher(const Program& program, const DataFlow& flow, int position,
                   const Options& options)
      : program_(program), flow_(flow), position_(position), options_(options) {}

  std::optional<LoopNest> match() {
    const Matmul& second = *plain_matmul_of(program_.steps[position_]);
    const Tensor weights = batch(second.a), values = batch(second.b), result = batch(second.result);
    softmax_ = softmax_before(weights.buffer, weights.dtype);
    if (softmax_ == nullptr || nominal(weights.sizes[2]) < kFewestKeys ||
        interval_of(weights.sizes[2]).low < 1 || result.elements() == 0 ||
        (is_half(result.dtype) && !options_.upcast_to_fp32)) {
      return std::nullopt;
    }
    const Tensor& scores = program_.values[softmax_->operand("self")];
    first_position_ = product_before(scores.buffer);
    if (first_position_ < 0 || flow_.epochs[first_position_] != flow_.epochs[position_]) return {};
    first_ = plain_matmul_of(program_.steps[first_position_]);
    const DType type = computed(result.dtype);
    const Expr depth = batch(first_->a).sizes[2];
    if (!AttentionBuilder::takes(depth, result.sizes[2]) || computed(scores.dtype) != type ||
        computed(batch(first_->a).dtype) != type) {
      return std::nullopt;
    }
    AttentionBuilder& b =
        builder_.emplace(program_, flow_.maps, result.sizes, weights.sizes[2], depth,
                         flow_.has_factors_of(*first_, result.dtype) ? result.dtype : type);
    const Expr &z = b.axes()[0], &row = b.axes()[1];
    if (!find_place(b.read(weights, {z, row, b.key_axis()})) || !find_intermediates()) return {};
    ScoreExpander expander(flow_, options_, position_, b, follows_product_, scores.elements());
    const OpId score = expander.expanded(b.read(scores, place_));
    // The product is read at one place only.
    if (score == kNoOp || expander.contracts().size() != 1) return std::nullopt;
    const std::optional<Dropout> dropout = dropout_in(expander);
    if (!dropout) return std::nullopt;
    copied_origins_ = expander.origins();
    const auto results = b.attend(score, b.read(values, {z, b.key_axis(), b.width_axis()}),
                                  *expander.contracts().begin(), dropout->kept);
    b.store(result, {z, row, b.width_axis()},
            dropout->kept == kNoOp
                ? results.weighted_mean
                : b.body().apply(OpKind::Mul, results.weighted_mean, dropout->scale));
    for (const Node* node : statistics_) {
      const Tensor& statistic = program_.values[node->results[0]];
      Shape index = place_;
      index[dim_] = 0;
      if (statistic.rank() < index.size()) index.erase(index.begin() + dim_);
      const bool is_of_weights = node->operand("self") == softmax_->results[0];
      b.store(statistic, index,
              is_of_weights                  ? results.greatest_weight
              : node->short_name() == "amax" ? results.greatest_score
                                             : results.logsumexp);
    }
    LoopNest nest = untagged(b.finish());
    const bool fits = size_of(nest).operations <= kLargestKernel.operations;
    return fits && may_precede_its_readers(nest) ? std::optional(nest) : std::nullopt;
  }

  // The positions of the steps whose work the nest does. No others need their results.
  const std::set<int>& replaced() const { return replaced_; }
  const std::vector<int>& copied_origins() const { return copied_origins_; }

 private:
  Tensor batch(ValueId id) const { return flow_.batch(id); }
  const LoopNest* map_of(BufferId buffer) const { return flow_.map_of(buffer); }

  // How a map has its value from the weights: it copies or casts one read, and may first multiply
  // that by another.
  struct WeightsMap {
    const Op* weights = nullptr;
    const Op* factor = nullptr;
  };

  // Each operand of a product is tried for the weights.
  std::vector<WeightsMap> readings_of(BufferId buffer) const {
    const auto is_read = [](const Op* op) {
      return op != nullptr && op->kind == OpKind::Read && op->inputs().empty();
    };
    if (is_read(flow_.source_of(buffer))) return {{flow_.source_of(buffer)}};
    if (map_of(buffer) == nullptr) return {};
    const Body& body = map_of(buffer)->body;
    const Op& value = body[body[writes_of(body).front()].args[0]];
    if (value.kind != OpKind::Mul) return {};
    const Op *const left = &body[value.args[0]], *const right = &body[value.args[1]];
    if (!is_read(left) || !is_read(right)) return {};
    return {{left, right}, {right, left}};
  }

  // Also notes the maps on the way. A cast that loses more than the matmul's type does would have
  // to round.
  const Node* softmax_before(BufferId buffer, DType used) {
    const DType type = program_.type_of(buffer).dtype;
    if (promote(type, used) != type) return nullptr;
    if (const auto found = flow_.softmaxes.find(buffer); found != flow_.softmaxes.end())
      return map_of(buffer) != nullptr ? found->second : nullptr;
    for (const WeightsMap& reading : readings_of(buffer)) {
      if (reading.factor != nullptr && std::exchange(has_factor_, true)) return nullptr;
      weights_maps_.push_back(reading);
      if (const Node* const softmax = softmax_before(reading.weights->ref, used)) return softmax;
      weights_maps_.pop_back();
      has_factor_ &= reading.factor == nullptr;
    }
    return nullptr;
  }

  struct Dropout {
    OpId kept = kNoOp, scale = kNoOp;
  };

  // Empty if the weights have a factor that is no choice between a constant and zero.
  std::optional<Dropout> dropout_in(ScoreExpander& expander) {
    if (factor_ == kNoOp) return Dropout{};
    const OpId factor = expander.expanded(factor_);
    const Body& body = builder_->body();
    if (factor == kNoOp || body[factor].kind != OpKind::Select) return std::nullopt;
    const auto [kept, scale, zero] = body[factor].args;
    const bool is_dropout = body[scale].kind == OpKind::Constant &&
                            body[zero].kind == OpKind::Constant && body[zero].real == 0 &&
                            body[scale].dtype == DType::F32 && !following_products(body)[kept];
    return is_dropout ? std::optional(Dropout{kept, scale}) : std::nullopt;
  }

  // The position of the largest matmul that the buffer is a map of, or -1.
  int product_before(BufferId scores) const {
    std::set<BufferId> waiting{scores};
    while (!waiting.empty()) {
      const BufferId buffer = waiting.extract(std::prev(waiting.end())).value();
      if (program_.type_of(buffer).elements() != program_.type_of(scores).elements()) continue;
      const int writer = flow_.writers[buffer];
      if (writer >= 0 && plain_matmul_of(program_.steps[writer]) != nullptr) return writer;
      if (map_of(buffer) == nullptr) continue;
      const Footprint footprint = footprint_of(program_, program_.steps[writer]);
      waiting.insert(footprint.reads.begin(), footprint.reads.end());
    }
    return -1;
  }

  // Finds the softmax's element that a weight is. Each row of the nest must be a row of it.
  bool find_place(OpId weight) {
    Op read = builder_->body()[weight];
    for (const auto& [source, factor] : weights_maps_) {
      const LoopNest& map = *map_of(read.ref);
      const Shape& whole = program_.type_of(source->ref).sizes;
      visits_every_row_ &= covers(map, *source, whole, (uint64_t{1} << whole.size()) - 1);
      Copier copier(map.body, {read.index.begin(), read.index.end() - 1});
      const auto at_point = [&](const Op* op) {
        return copier.translate(static_cast<OpId>(op - &map.body[0]));
      };
      if (factor != nullptr) factor_ = builder_->body().add(at_point(factor));
      read = at_point(source);
    }
    place_.assign(read.index.begin(), read.index.end() - 1);
    const Shape& sizes = program_.type_of(read.ref).sizes;
    const auto* const dim = (*softmax_)["dim"].as<Expr>();
    if (dim == nullptr || !dim->is_constant() || sizes.empty()) return false;
    dim_ = static_cast<int>(dim->constant() + (dim->constant() < 0 ? std::ssize(sizes) : 0));
    const Expr& key = builder_->key_axis();
    const auto uses_key = [&](const Expr& at) { return at.uses_axis(key.as_atom()->id); };
    const Tensor weights = batch(plain_matmul_of(program_.steps[position_])->a);
    return key.as_atom() != nullptr && place_[dim_] == key && sizes[dim_] == weights.sizes[2] &&
           std::ranges::count_if(place_, uses_key) == 1 && is_dense(weights) &&
           weights.elements() == product(sizes);
  }

  // Whether the rows' statistic can come from the nest.
  bool is_row_statistic(const Node& node) const {
    const auto* const dims = node["dim"].as<Argument::List>();
    const auto rank = static_cast<int64_t>(place_.size());
    return visits_every_row_ && dims != nullptr && dims->size() == 1 &&
           ((*dims)[0] == Argument{Expr(dim_)} || (*dims)[0] == Argument{Expr(dim_ - rank)});
  }

  // A checkpoint may compute the statistics again before the result. Their readers must then be
  // able to wait for the nest.
  bool may_precede_its_readers(const LoopNest& nest) const {
    const Footprint own = footprint_of(program_, {nest});
    std::set<BufferId> waiting(own.writes.begin(), own.writes.end()), met;
    while (!waiting.empty()) {
      const BufferId buffer = waiting.extract(waiting.begin()).value();
      if (std::ranges::count(own.reads, buffer) > 0) return false;
      if (!met.insert(buffer).second) continue;
      for (const int reader : flow_.readers[buffer]) {
        if (reader > position_) continue;
        const Step& step = program_.steps[reader];
        if (step.scatters || (!step.is_nest() && plain_matmul_of(step) == nullptr)) return false;
        const Footprint footprint = footprint_of(program_, step);
        waiting.insert(footprint.writes.begin(), footprint.writes.end());
      }
    }
    return true;
  }

  // Follows the first product to the second. Nothing on the way may be needed elsewhere.
  bool find_intermediates() {
    std::set<BufferId> ends;
    for (const auto& [operand, node] : flow_.statistics) {
      const bool is_known = operand == softmax_->operand("self") ||
                            (operand == softmax_->results[0] && node->short_name() == "amax");
      if (!is_known || !is_row_statistic(*node)) continue;
      statistics_.push_back(node);
      ends.insert(program_.values[node->results[0]].buffer);
    }
    std::vector<int> waiting{first_position_};
    while (!waiting.empty()) {
      const int position = waiting.back();
      waiting.pop_back();
      const Step& step = program_.steps[position];
      if (position == position_ || !replaced_.insert(position).second) continue;
      if (step.mutates || (!step.is_nest() && position != first_position_)) return false;
      for (const BufferId id : footprint_of(program_, step).writes) {
        if (ends.contains(id)) continue;
        if (flow_.is_returned[id] || program_.buffers[id].kept) return false;
        follows_product_.insert(id);
        waiting.insert(waiting.end(), flow_.readers[id].begin(), flow_.readers[id].end());
      }
    }
    return !follows_product_.contains(batch(plain_matmul_of(program_.steps[position_])->b).buffer);
  }

  const Program& program_;
  const DataFlow& flow_;
  int position_, first_position_ = -1;
  const Options& options_;
  const Matmul* first_ = nullptr;
  const Node* softmax_ = nullptr;
  std::vector<WeightsMap> weights_maps_;  // from the matmul back to the softmax
  bool has_factor_ = false;
  OpId factor_ = kNoOp;  // in the nest
  int dim_ = 0;          // the softmax's
  Shape place_;          // of a point of the nest, in the softmax's operand
  bool visits_every_row_ = true;
  std::vector<const Node*> statistics_;
  std::set<BufferId> follows_product_;
  std::set<int> replaced_;
  std::vector<int> copied_origins_;
  std::optional<AttentionBuilder> builder_;
};

// A target that leaves attention to a library still takes what it would not have given to it.
bool is_wanted(const Device& device, const LoopNest& nest, const TargetInfo& target_info) {
  const AttentionProblem problem = attention_problem_of(nest);
  if (has_dropout(nest) && !target_info.streams_factors(device, nest)) return false;
  return (target_info.generates_attention(device) || target_info.tiles_attention(device, problem) ||
          target_info.beats_fused_attention(device, problem)) &&
         target_info.takes(device, nest);
}

// In their order, except that one which needs an `awaited` buffer follows the step that writes it.
std::vector<Step> in_order_of_need(const Program& program, std::vector<Step> given,
                                   std::set<BufferId> awaited) {
  std::vector<Step> steps, waiting;
  const auto offer = [&](Step step) {
    const Footprint footprint = footprint_of(program, step);
    const bool waits =
        std::ranges::any_of(footprint.reads, [&](BufferId id) { return awaited.contains(id); });
    bool releases = false;
    for (const BufferId id : footprint.writes) {
      if (waits) awaited.insert(id);
      if (!waits) releases |= awaited.erase(id) > 0;
    }
    (waits ? waiting : steps).push_back(std::move(step));
    return releases;
  };
  for (Step& step : given) {
    for (bool releases = offer(std::move(step)); std::exchange(releases, false);) {
      for (Step& earlier : std::exchange(waiting, {})) releases |= offer(std::move(earlier));
    }
  }
  FERRITE_ASSERT(waiting.empty());
  return steps;
}

}  // namespace

int generate_attention(Program& program, const Graph& graph, const TargetInfo& target_info) {
  DataFlow flow(program, graph);
  std::map<int, Step> made;
  std::set<int> replaced;
  for (int position = 0; position < program.steps.size(); ++position) {
    check_interrupt();
    const Step& step = program.steps[position];
    if (auto nest = nest_for_attention_call(program, flow.maps, step, target_info)) {
      const Device device = program.values[step.call()->node.results[0]].device;
      made[position] = {std::move(*nest), device, step.origins};
    }
    if (plain_matmul_of(step) == nullptr) continue;
    AttentionMatcher matcher(program, flow, position, target_info.options);
    std::optional<LoopNest> nest = matcher.match();
    const auto is_taken = [&](int other) { return made.contains(other); };
    if (!nest || !is_wanted(step.device, *nest, target_info) ||
        std::ranges::any_of(matcher.replaced(), is_taken))
      continue;
    Step& fused = made[position] = {std::move(*nest), step.device, step.origins};
    fused.origins = united(fused.origins, matcher.copied_origins());
    for (const int other : matcher.replaced()) {
      fused.origins = united(fused.origins, program.steps[other].origins);
      replaced.insert(other);
      if (const BufferId id = program.steps[other].defines; id != kNoBuffer) flow.maps[id] = -1;
    }
  }
  if (made.empty()) return 0;
  std::set<BufferId> results;
  for (auto& [position, step] : made) {
    if (target_info.streams_factors(step.device, step.nest()))
      step.nest() = with_stored_factors(flow, position, step.nest());
    for (const BufferId id : footprint_of(program, step).writes) {
      program.buffers[id].computed = true;
      results.insert(id);
    }
  }
  std::vector<Step> steps;
  for (int position = 0; position < program.steps.size(); ++position) {
    if (replaced.contains(position)) continue;
    steps.push_back(std::move(made.contains(position) ? made[position] : program.steps[position]));
  }
  program.steps = in_order_of_need(program, std::move(steps), std::move(results));
  remove_dead_work(program);
  return static_cast<int>(made.size());
}

}  // namespace ferrite
