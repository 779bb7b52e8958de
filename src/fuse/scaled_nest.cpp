#include "fuse/scaled_nest.h"

#include <algorithm>

#include "ir/contraction.h"
#include "ir/layout.h"

namespace ferrite {
namespace {

// How many rows of A, and columns of B, share each scale for a block along K. Empty for other
// scales, and for those that do not lie as PyTorch demands.
std::optional<std::pair<int, int>> scale_blocks_of(const Program& program, const Matmul& matmul) {
  const Shape &a = program.values[matmul.a].sizes, &b = program.values[matmul.b].sizes;
  const Tensor &of_a = program.values[matmul.scale_a], &of_b = program.values[matmul.scale_b];
  const Expr steps = ceil_div(a[1], kScaleBlock);
  for (const auto& [rows, columns] :
       {std::pair{1, kScaleBlock}, std::pair{1, 1}, std::pair{kScaleBlock, 1}}) {
    if (steps != 1 && of_a.sizes == Shape{ceil_div(a[0], rows), steps} &&
        of_b.sizes == Shape{steps, ceil_div(b[1], columns)} &&
        of_a.strides[rows == 1 ? 0 : 1] == 1 && of_b.strides[columns == 1 ? 1 : 0] == 1) {
      return std::pair{rows, columns};
    }
  }
  return std::nullopt;
}

// Tracing lets through types and sizes for which PyTorch must raise.
bool is_valid_fp8_call(const Program& program, const Typed<Matmul>& step) {
  const Matmul& matmul = step.operation;
  const Tensor &a = program.values[matmul.a], &b = program.values[matmul.b];
  const Tensor& result = program.values[matmul.result];
  if (!is_fp8(a.dtype) || !is_fp8(b.dtype) || (a.dtype == DType::E5M2 && b.dtype == DType::E5M2) ||
      matmul.scale_a == kNoValue || matmul.scale_b == kNoValue ||
      step.node.operand("scale_result") != kNoValue ||
      (!is_half(result.dtype) && result.dtype != DType::F32)) {
    return false;
  }
  const Tensor &of_a = program.values[matmul.scale_a], &of_b = program.values[matmul.scale_b];
  const bool is_by_tensor = of_a.elements() == 1 && of_b.elements() == 1;
  const bool is_by_row = of_a.sizes == Shape{a.sizes[0], 1} && of_b.sizes == Shape{1, b.sizes[1]};
  if (of_a.dtype != DType::F32 || of_b.dtype != DType::F32) return false;
  if (!is_by_tensor && !is_by_row) {
    return scale_blocks_of(program, matmul) && matmul.bias == kNoValue &&
           step.node["use_fast_accum"] != Argument{true};
  }
  if (matmul.bias == kNoValue) return true;
  const Tensor& bias = program.values[matmul.bias];
  return is_half(bias.dtype) && bias.dtype == result.dtype && bias.sizes == Shape{b.sizes[1]};
}

}  // namespace

std::optional<LoopNest> scaled_nest(const Program& program, const Typed<Matmul>& step) {
  const Matmul& matmul = step.operation;
  if (matmul.a == kNoValue || matmul.b == kNoValue) return std::nullopt;
  for (const ValueId id :
       {matmul.a, matmul.b, matmul.result, matmul.bias, matmul.scale_a, matmul.scale_b}) {
    if (id != kNoValue && (!program.buffers[program.values[id].buffer].type ||
                           program.values[id].device != program.values[matmul.result].device)) {
      return std::nullopt;
    }
  }
  const Tensor &a = program.values[matmul.a], &b = program.values[matmul.b];
  const Tensor& result = program.values[matmul.result];
  if (a.rank() != 2 || b.rank() != 2 || a.sizes[1] != b.sizes[0]) return std::nullopt;
  const bool is_int8 = a.dtype == DType::I8 && b.dtype == DType::I8 && result.dtype == DType::I32;
  if (!is_int8 && !is_valid_fp8_call(program, step)) return std::nullopt;

  LoopNest nest{{1, a.sizes[0], b.sizes[1], a.sizes[1]}, 3, {}};
  Body& body = nest.body;
  const std::vector<Expr> axes = nest.axes();
  const Expr &row = axes[1], &column = axes[2], &term = axes[3];
  const DType type = computed(result.dtype);
  const auto access = [&](OpKind kind, const Tensor& x, const Shape& index, OpId value) {
    return body.add({.kind = kind,
                     .dtype = computed(x.dtype),
                     .args = {value, kNoOp, kNoOp},
                     .index = {x.elements() == 1 ? x.offset : offset_of(x, index)},
                     .ref = x.buffer,
                     .stored = x.dtype});
  };
  const auto load = [&](ValueId id, const Shape& index) {
    return body.cast(access(OpKind::Load, program.values[id], index, kNoOp), type);
  };
  OpId left = load(matmul.a, {row, term}), right = load(matmul.b, {term, column});
  const auto blocks = is_int8 ? std::nullopt : scale_blocks_of(program, matmul);
  if (blocks) {
    const Expr step = floor_div(term, kScaleBlock);
    left =
        body.apply(OpKind::Mul, left, load(matmul.scale_a, {floor_div(row, blocks->first), step}));
    right = body.apply(OpKind::Mul, right,
                       load(matmul.scale_b, {step, floor_div(column, blocks->second)}));
  }
  OpId sum = body.add({.kind = OpKind::Reduce,
                       .dtype = type,
                       .args = {body.apply(OpKind::Mul, left, right), kNoOp, kNoOp},
                       .ref = static_cast<int>(Reducer::Dot),
                       .stored = a.dtype,
                       .relaxed = !is_int8 && step.node["use_fast_accum"] == Argument{true}});
  if (!is_int8 && !blocks) {
    sum = body.apply(OpKind::Mul, sum, load(matmul.scale_a, {row, 0}));
    sum = body.apply(OpKind::Mul, sum, load(matmul.scale_b, {0, column}));
  }
  if (matmul.bias != kNoValue) sum = body.apply(OpKind::Add, sum, load(matmul.bias, {column}));
  access(OpKind::Store, result, {row, column}, sum);
  return nest;
}

}  // namespace ferrite
