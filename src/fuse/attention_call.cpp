#include "fuse/attention_call.h"

#include <cmath>

#include "fuse/attention_builder.h"
#include "fuse/rounding.h"
#include "sym/interval.h"

namespace ferrite {
namespace {

using Adjustment = attention::fallback::Step::Kind;
using AdjustmentSource = attention::fallback::Step::Source;

bool broadcasts(const Tensor& mask, const Shape& sizes) {
  if (mask.rank() != 2 && mask.rank() != 4) return false;
  return std::equal(mask.sizes.rbegin(), mask.sizes.rend(), sizes.rbegin(),
                    [](const Expr& own, const Expr& size) { return own == 1 || own == size; });
}

// PyTorch's own call on the CPU. Anything irregular stays with PyTorch, which may have an error for
// it.
std::optional<Attention> direct_attention_of(const Program& program, const Node& node) {
  if (node.op != "aten._scaled_dot_product_flash_attention_for_cpu.default" ||
      node["dropout_p"] != Argument{0.0} || node["is_causal"].as<bool>() == nullptr) {
    return std::nullopt;
  }
  Attention call{.query = node.operand("query"),
                 .key = node.operand("key"),
                 .value = node.operand("value"),
                 .scores = {.query_scale = {1.0}, .key_scale = {1.0}, .zeroes_empty_rows = true},
                 .results = node.results};
  const Tensor &query = program.values[call.query], &key = program.values[call.key];
  if (query.rank() != 4 || key.rank() != 4 || program.values[call.value].sizes != key.sizes ||
      !key.sizes[3].is_constant()) {
    return std::nullopt;
  }
  const DType wide = computed(query.dtype);
  const auto* const given = node["scale"].as<double>();
  if (given == nullptr && !node["scale"].is_none()) return std::nullopt;
  const double scale = given != nullptr ? *given : 1 / std::sqrt(key.sizes[3].constant());
  std::vector<Attention::ScoreStep>& steps = call.scores.steps;
  steps.push_back({Adjustment::Multiply, AdjustmentSource::Number, wide, {scale}});
  if (const ValueId id = node.operand("attn_mask"); id != kNoValue) {
    const Tensor& mask = program.values[id];
    if ((mask.dtype != query.dtype && mask.dtype != wide) ||
        !broadcasts(mask, {query.sizes[0], query.sizes[1], query.sizes[2], key.sizes[2]})) {
      return std::nullopt;
    }
    steps.push_back({Adjustment::Add, AdjustmentSource::Tensor, wide, {1.0}, id});
  }
  if (*node["is_causal"].as<bool>()) {
    if (!(scale > 0)) return std::nullopt;  // PyTorch scales its mask too
    steps.push_back({Adjustment::FillWhere, AdjustmentSource::Future, wide, {-HUGE_VAL}});
  }
  return call;
}

std::optional<Attention> inference_of(const Program& program, const Step& step) {
  if (step.is_nest() || std::ranges::count(step.call()->node.results, kNoValue) > 0) return {};
  for (const ValueId id : references_in(step.call()->node.arguments)) {
    if (!program.buffers[program.values[id].buffer].type) return std::nullopt;
  }
  const auto* const typed = std::get_if<Typed<Attention>>(&step.work);
  if (typed == nullptr) return direct_attention_of(program, step.call()->node);
  if (typed->operation.kind != Attention::Kind::Inference) return std::nullopt;
  return typed->operation;
}

// Follows the program's own steps, so that the nest needs no guard.
class AttentionCallWriter {
 public:
  AttentionCallWriter(const Program& program, const Attention& call)
      : program_(program),
        call_(call),
        query_(program.values[call.scores.spelled_query == kNoValue ? call.query
                                                                    : call.scores.spelled_query]),
        key_(program.values[call.key]),
        value_(program.values[call.value]),
        type_(computed(key_.dtype)) {}

  // Empty if no nest takes these operands.
  std::optional<AttentionProblem> problem() const {
    const Shape &query = query_.sizes, &key = key_.sizes, &value = value_.sizes;
    if (query[0] != key[0] || query[3] != key[3] ||
        !std::equal(key.begin(), key.end() - 1, value.begin()) ||
        !AttentionBuilder::takes(key[3], value[3]) || !is_float(key_.dtype) || is_fp8(key_.dtype) ||
        query_.dtype != key_.dtype || value_.dtype != key_.dtype || query_.elements() == 0 ||
        interval_of(key[2]).low < 1 || interval_of(key[1]).low < 1 ||
        floor_div(query[1], key[1]) * key[1] != query[1]) {
      return std::nullopt;
    }
    const bool is_masked = std::ranges::any_of(
        call_.scores.steps, [](const auto& step) { return step.kind > Adjustment::Divide; });
    return AttentionProblem{key_.dtype, query[2], key[2], key[3], is_masked};
  }

  LoopNest write(const std::vector<int>& maps) {
    const Shape& sizes = key_.sizes;
    const Expr group = floor_div(query_.sizes[1], sizes[1]);  // of heads that share their keys
    AttentionBuilder& b = builder_.emplace(
        program_, maps, Shape{sizes[0], sizes[1], group, query_.sizes[2], value_.sizes[3]},
        sizes[2], sizes[3], key_.dtype);
    const Expr &batch = b.axes()[0], &key_head = b.axes()[1], &row = b.axes()[3];
    const Expr head = key_head * group + b.axes()[2];
    const OpId query = b.read(query_, {batch, head, row, b.depth_axis()});
    const OpId key = b.read(key_, {batch, key_head, b.key_axis(), b.depth_axis()});
    const OpId product =
        b.contract(scaled(query, call_.scores.query_scale), scaled(key, call_.scores.key_scale));
    OpId score = product;
    for (const Attention::ScoreStep& step : call_.scores.steps) {
      score = adjusted(score, step, {batch, head, row, b.key_axis()});
      score = as_stored(body(), score, step.rounding);
    }
    const auto [mean, greatest, logsumexp, greatest_weight] =
        b.attend(score, b.read(value_, {batch, key_head, b.key_axis(), b.width_axis()}), product);
    const auto store = [&](ValueId result, const Shape& index, OpId value, OpId top) {
      const OpId is_empty = body().apply(OpKind::Eq, top, body().constant(type_, -INFINITY));
      if (call_.scores.zeroes_empty_rows)
        value = body().apply(OpKind::Select, is_empty, body().constant(type_, 0), value);
      b.store(program_.values[result], index, value);
    };
    store(call_.results[0], {batch, head, row, b.width_axis()}, mean, greatest);
    if (call_.results.size() > 1) store(call_.results[1], {batch, head, row}, logsumexp, greatest);
    return b.finish();
  }

 private:
  Body& body() { return builder_->body(); }

  OpId number(const Argument& argument) {
    if (const auto* const real = argument.as<double>()) return body().constant(type_, *real);
    if (const auto* const flag = argument.as<bool>()) return body().constant(type_, *flag ? 1 : 0);
    const auto* const real = argument.as<Argument::FloatBits>();
    OpId value = body().add({.kind = OpKind::Index,
                             .dtype = DType::I64,
                             .index = {real != nullptr ? real->bits : *argument.as<Expr>()}});
    if (real != nullptr)
      value =
          body().add({.kind = OpKind::Bits, .dtype = DType::F64, .args = {value, kNoOp, kNoOp}});
    return body().cast(value, type_);
  }

  OpId scaled(OpId value, const Argument& factor) {
    if (factor == Argument{1.0} || factor == Argument{Expr(1)}) return value;
    return body().apply(OpKind::Mul, value, number(factor));
  }

  // As Recomputation::adjusted, in runtime/attention.
  OpId adjusted(OpId score, const Attention::ScoreStep& step, const Shape& place) {
    const bool has_tensor = step.source == AdjustmentSource::Tensor;
    const OpId operand = has_tensor ? builder_->read(program_.values[step.tensor], place) : kNoOp;
    if (step.kind <= Adjustment::Divide) {
      return body().apply(step.kind == Adjustment::Divide ? OpKind::Div : OpKind::Mul, score,
                          has_tensor ? body().cast(operand, type_) : number(step.number));
    }
    if (step.kind == Adjustment::Add && has_tensor)
      return body().apply(OpKind::Add, score, scaled(body().cast(operand, type_), step.number));
    OpId is_kept = operand;
    if (!has_tensor) {
      is_kept = body().add(
          {.kind = OpKind::Inside, .dtype = DType::Bool, .index = {place[2] - place[3]}});
    } else if (step.kind == Adjustment::FillWhere) {
      is_kept = body().apply(OpKind::Not, operand);
    }
    if (step.kind >= Adjustment::FillWhere)
      return body().apply(OpKind::Select, is_kept, score, number(step.number));
    const OpId zero = body().constant(type_, 0);
    return body().apply(OpKind::Add, score,
                        body().apply(OpKind::Select, is_kept, zero, number(step.number)));
  }

  const Program& program_;
  const Attention& call_;
  const Tensor &query_, &key_, &value_;
  DType type_;
  std::optional<AttentionBuilder> builder_;
};

}  // namespace

std::optional<LoopNest> nest_for_attention_call(const Program& program,
                                                const std::vector<int>& maps, const Step& step,
                                                const TargetInfo& target_info) {
  const std::optional<Attention> call = inference_of(program, step);
  if (!call) return std::nullopt;
  AttentionCallWriter writer(program, *call);
  const std::optional<AttentionProblem> problem = writer.problem();
  if (!problem || !target_info.beats_fused_attention(program.values[call->key].device, *problem))
    return std::nullopt;
  return writer.write(maps);
}

}  // namespace ferrite
