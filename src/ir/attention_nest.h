#pragma once

#include "ir/nest.h"

namespace ferrite {

// Attention as a nest. Its last outer axis runs over a value's elements, its first inner one over
// the keys, and its second over a key's elements:
//
//   product = Contract(query, key)
//   sum = Attend(score(product), value, product)
//
// So the operands' prologues, the score function and the epilogue are all ordinary operations.
// A gradient has a Weigh for the Attend, its weight for the score, and perhaps a second product.
struct AttentionNest {
  OpId product = kNoOp, second_product = kNoOp, attend = kNoOp;
  OpId query = kNoOp, key = kNoOp, value = kNoOp, score = kNoOp;
  int width_axis = 0, key_axis = 0, depth_axis = 0;
  uint64_t row_axes = 0;    // the outer axes whose points share their keys and values
  uint64_t batch_axes = 0;  // the others, less the width

  explicit AttentionNest(const LoopNest& nest);
};

// Or a gradient of it, which only a target that tiles attention is given.
inline bool is_attention(const LoopNest& nest) { return nest.body.has(OpKind::Contract); }

// Whether some of its weights are dropped after the softmax.
bool has_dropout(const LoopNest& nest);

// A product that is shallower than its nest is padded with zeros. This is a factor without that.
struct UnpaddedFactor {
  OpId id = kNoOp;
  int64_t length = 0;  // along its element axis: the depth, or for a value the width
};
UnpaddedFactor unpadded_factor(const LoopNest& nest, OpId factor, int element_axis);

// Marks the Contracts and all that is computed from them.
std::vector<bool> following_products(const Body& body);

// What decides between a nest and a library's kernel.
struct AttentionProblem {
  DType dtype = DType::F32;
  Expr queries, keys, depth;
  bool is_masked = false;
};

// The queries are taken to be the outer axis before the width, as they are when a nest is made.
AttentionProblem attention_problem_of(const LoopNest& nest);

// A constant that stands for a score is a mask's fill if it is no greater than this.
inline constexpr double kGreatestFill = -9984;  // -1e4 in bf16
// A score this far below its row's greatest has no weight in fp32.
inline constexpr double kWeightlessGap = 128;
// Such a score has no weight beside any ordinary one, whatever product is added to it.
inline double masked_score(DType type) { return -0.9 * info_of(type).most; }

// Components of an Attend, beside the sum of the weighted values. That sum may be scaled down so as
// not to overflow, and its divisor with it.
inline constexpr int kGreatestScore = 1, kSumOfWeights = 2, kDivisor = 3;

// Where a score may have weight, as far as that can be told without the product.
struct Visibility {
  OpId is_visible = kNoOp;
  // Whether each other score is -inf, and not just near its type's least value. A row with no
  // visible key would then still have weights.
  bool is_exact = true;
};

// Adds it to the body, in which `score` is a function of `product`.
Visibility add_visibility(Body& body, OpId score, OpId product);

}  // namespace ferrite
