#pragma once

#include "passes/attention/attention.h"
#include "passes/attention/factors.h"
#include "passes/attention/flow.h"

namespace ferrite::attention {

// Thrown where a chain began as attention, but cannot be fused.
struct Declined {
  std::string reason;
};

struct Labelled {
  ValueId value = kNoValue;
  Labels labels{};
};

// An adjustment as the graph spells it.
struct Link {
  Adjustment::Kind kind = Adjustment::Kind::Multiply;
  Argument operand;
  Labels labels{};       // of the scores that it is applied to
  Argument number{1.0};  // a tensor, if it is a fill
  DType dtype = DType::F32;
};

// The way from two operands, through scores and weights, to a result.
struct Chain {
  Labelled query{}, key{}, value{}, result{};
  Dimension keys{}, key_width{}, value_width{};
  std::optional<Dimension> queries{};  // where the spelling tells them from heads
  std::vector<Link> links{};
  DType product = DType::F32;  // that the first contraction's result is rounded to
  bool has_default_scale = false;
  bool zeroes_empty_rows = false;
  bool has_strided_mask = false;
  bool causal = false;
  std::optional<Link> sink{};
  double dropout = 0;
  ValueId after_dropout = kNoValue;
};

// The chain that a node belongs to, or nothing if it is no attention at all. Both may throw
// Declined.
std::optional<Chain> chain_around_softmax(const Flow& flow, const Node& softmax, Factors& factors);
std::optional<Chain> chain_of_direct_call(const Flow& flow, const Node& call, Factors& factors);

}  // namespace ferrite::attention
