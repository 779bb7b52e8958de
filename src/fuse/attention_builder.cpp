#include "fuse/attention_builder.h"

#include <cmath>

#include "ir/attention_nest.h"
#include "ir/layout.h"

namespace ferrite {

std::vector<int> map_positions(const Program& program) {
  std::vector<int> positions(program.buffers.size(), -1);
  for (int position = 0; position < program.steps.size(); ++position) {
    const BufferId buffer = program.steps[position].defines;
    if (buffer != kNoBuffer) positions[buffer] = position;
  }
  return positions;
}

AttentionBuilder::AttentionBuilder(const Program& program, const std::vector<int>& maps,
                                   Shape outer, const Expr& keys, const Expr& depth, DType type)
    : program_(program), maps_(maps), type_(computed(type)), operand_type_(type) {
  nest_.outer_rank = static_cast<int>(outer.size());
  nest_.extents = std::move(outer);
  nest_.extents.insert(nest_.extents.end(), {keys, depth});
  axes_ = make_axes(nest_.extents);
}

bool AttentionBuilder::takes(const Expr& depth, const Expr& width) {
  constexpr int64_t kWidest = 576;
  return std::ranges::all_of(std::array{depth, width}, [](const Expr& size) {
    return size.is_constant() && size.constant() > 0 && size.constant() <= kWidest;
  });
}

OpId AttentionBuilder::read(const Tensor& tensor, Shape index) {
  index.erase(index.begin(), index.end() - tensor.rank());
  for (int dim = 0; dim < tensor.rank(); ++dim) {
    if (tensor.sizes[dim] == 1) index[dim] = 0;
  }
  Op op{.kind = OpKind::Load,
        .dtype = computed(tensor.dtype),
        .ref = tensor.buffer,
        .stored = tensor.dtype};
  if (maps_[tensor.buffer] >= 0) {
    op.kind = OpKind::Read;
    op.index = coordinates_in(program_.type_of(tensor.buffer), tensor, index);
  }
  op.index.push_back(offset_of(tensor, index));
  return body().add(std::move(op));
}

void AttentionBuilder::store(const Tensor& tensor, const Shape& index, OpId value) {
  const DType type = computed(tensor.dtype);
  body().add({.kind = OpKind::Store,
              .dtype = type,
              .args = {body().cast(value, type), kNoOp, kNoOp},
              .index = {offset_of(tensor, index)},
              .ref = tensor.buffer,
              .stored = tensor.dtype});
}

OpId AttentionBuilder::contract(OpId query, OpId key) {
  return body().add({.kind = OpKind::Contract,
                     .dtype = type_,
                     .args = {query, key, kNoOp},
                     .stored = operand_type_});
}

OpId AttentionBuilder::weigh(OpId weight, OpId value) {
  return body().add({.kind = OpKind::Weigh,
                     .dtype = type_,
                     .args = {weight, value, kNoOp},
                     .stored = operand_type_});
}

AttentionBuilder::Results AttentionBuilder::attend(OpId score, OpId value, OpId product,
                                                   OpId kept) {
  Body& b = body();
  const OpId sum = b.add({.kind = OpKind::Attend,
                          .dtype = type_,
                          .args = {score, value, product},
                          .mask = kept,
                          .stored = operand_type_});
  const auto part = [&](int component) {
    return b.add(
        {.kind = OpKind::Part, .dtype = type_, .args = {sum, kNoOp, kNoOp}, .ref = component});
  };
  const OpId greatest = part(kGreatestScore), weights = part(kSumOfWeights);
  const OpId is_infinite = b.apply(OpKind::Eq, greatest, b.constant(type_, INFINITY));
  const OpId logsumexp = b.apply(OpKind::Add, b.apply(OpKind::Log, weights), greatest);
  return {b.apply(OpKind::Div, sum, part(kDivisor)), greatest,
          b.apply(OpKind::Select, is_infinite, greatest, logsumexp),
          b.apply(OpKind::Div, b.apply(OpKind::Exp, b.apply(OpKind::Sub, greatest, greatest)),
                  weights)};
}

}  // namespace ferrite
