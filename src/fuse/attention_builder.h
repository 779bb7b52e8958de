#pragma once

#include "ir/program.h"

namespace ferrite {

// By buffer: the position of the map that fills it, or -1.
std::vector<int> map_positions(const Program& program);

// Writes an attention nest in a program that is yet to be inlined. See ir/attention_nest.h.
class AttentionBuilder {
 public:
  // `outer` ends with the width of a value. The operands of both products may be rounded to `type`.
  AttentionBuilder(const Program& program, const std::vector<int>& maps, Shape outer,
                   const Expr& keys, const Expr& depth, DType type);

  // Whether kernels take keys and values of these sizes.
  static bool takes(const Expr& depth, const Expr& width);

  Body& body() { return nest_.body; }
  const Shape& axes() const { return axes_; }
  const Expr& width_axis() const { return axes_[nest_.outer_rank - 1]; }
  const Expr& key_axis() const { return axes_[nest_.outer_rank]; }
  const Expr& depth_axis() const { return axes_[nest_.outer_rank + 1]; }

  // A dimension of size 1 broadcasts.
  OpId read(const Tensor& tensor, Shape index);
  void store(const Tensor& tensor, const Shape& index, OpId value);

  OpId contract(OpId query, OpId key);

  OpId weigh(OpId weight, OpId value);

  struct Results {
    OpId weighted_mean, greatest_score, logsumexp, greatest_weight;
  };
  // A key that is not `kept` adds nothing of its value.
  Results attend(OpId score, OpId value, OpId product, OpId kept = kNoOp);

  LoopNest finish() const { return pruned(nest_); }

 private:
  const Program& program_;
  const std::vector<int>& maps_;
  LoopNest nest_;
  Shape axes_;
  DType type_, operand_type_;
};

}  // namespace ferrite
