#pragma once

#include <list>
#include <map>

#include "graph/graph.h"

// Finds attention by its meaning in a forward graph, before autograd has seen it.
namespace ferrite::attention {

// Scores this far below the rest of their row are taken to have no weight.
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

// One thing that is done to the scores. A tensor operand broadcasts against them.
struct Adjustment {
  enum class Kind : uint8_t { Multiply, Divide, Add, FillWhere, FillUnless };
  Kind kind = Kind::Multiply;
  std::variant<double, Expr, Operand> operand;  // an Expr may stand for a symbolic float
  double number = 1;                            // what an addend is weighted by, or the fill
  DType dtype = DType::F32;                     // of the adjusted scores
};

struct Attention {
  Operand query, key, value;  // key and value may have fewer heads
  Operand result;             // the value to replace; its steps lead from the fused result to it
  Shape sizes;                // batch, heads, queries, keys, the keys' width, the values' width
  std::list<Adjustment> adjustments{};
  bool has_default_scale = false;  // the scores are also divided by the root of the keys' width
  bool causal = false;
  int masks_dropped = 0;  // proved all-true or causal
  double dropout = 0;
  ValueId after_dropout = kNoValue;
  bool is_direct = false;  // the program called scaled_dot_product_attention itself
};

// Where in the user's program a value has a name and still holds its contents.
struct Lifetime {
  int from = 0, until = 0;
};
using Names = std::map<ValueId, Lifetime>;

struct Findings {
  std::vector<Attention> found;
  std::vector<std::string> refusals;  // why something that began as attention was left alone
};

// Operands and results are named values. What is read outside the graph must be among its outputs.
Findings find_attention(const Graph& graph, Names names);

}  // namespace ferrite::attention
