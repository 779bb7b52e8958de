#pragma once

#include <list>
#include <map>

#include "ir/graph.h"
#include "runtime/attention/job.h"

// Finds attention by its meaning in a forward graph, before autograd has seen it.
namespace ferrite::attention {

// A value this low is taken for a mask's. The run-time guard checks that it leaves no weight.
inline constexpr double kMaskedOut = -9984;  // -1e4 in bf16

struct ViewStep {
  enum class Kind : uint8_t { Reshape, Permute, Expand };
  Kind kind = Kind::Reshape;
  Shape arguments;
};

// A value converted to `dtype`, then brought to [batch, heads, rows, columns].
struct Operand {
  ValueId value = kNoValue;
  DType dtype = DType::F32;
  std::vector<ViewStep> steps{};
};

// A causal mask that is never built: 1 where the key comes after the query, and 0 elsewhere.
struct Future {};

// One thing that is done to the scores. A tensor operand broadcasts against them.
struct Adjustment {
  using Kind = fallback::Step::Kind;
  using Value = std::variant<double, Expr, Operand, Future>;  // an Expr may be a symbolic float
  Kind kind = Kind::Multiply;
  Value operand;
  double number = 1;         // what an addend is weighted by, or the fill
  DType dtype = DType::F32;  // that the adjusted scores are rounded to
};

struct Attention {
  Operand query, key, value;  // key and value may have fewer heads
  Operand result;             // the value to replace; its steps lead from the fused result to it
  Shape sizes;                // batch, heads, queries, keys, the keys' width, the values' width
  double query_scale = 1, key_scale = 1;
  std::list<Adjustment> adjustments{};
  bool has_default_scale = false;  // the scores are first divided by the root of the keys' width
  bool has_wide_scores = false;    // the product is kept in a wider type than its operands'
  bool zeroes_empty_rows = false;  // where a plain softmax gives NaN
  int masks_dropped = 0;           // proved all-true or causal
  std::optional<Operand> sink{};   // for each row one more score, which has no value
  double dropout = 0;
  ValueId after_dropout = kNoValue;
  bool is_direct = false;         // the program called scaled_dot_product_attention itself
  bool has_strided_mask = false;  // in a direct call, which CUDA's fused kernels then do not take
};

// Where in the user's program a value has a name and still holds its contents.
struct Lifetime {
  int from = 0, until = 0;
};
using Names = std::map<ValueId, Lifetime>;

struct Findings {
  std::vector<Attention> found;
  std::vector<std::string> declined;  // why spelled-out attention was left alone
};

// Operands and results are named values. What is read outside the graph must be among its outputs.
Findings find_attention(const Graph& graph, Names names);

}  // namespace ferrite::attention
