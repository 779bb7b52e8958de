#include "fuse/matmul_nest.h"

#include <algorithm>

#include "fuse/rounding.h"
#include "ir/contraction.h"
#include "ir/layout.h"
#include "lower/views.h"
#include "sym/bounds.h"

namespace ferrite {
namespace {

Tensor swapped(Tensor tensor) {
  std::swap(tensor.sizes[1], tensor.sizes[2]);
  std::swap(tensor.strides[1], tensor.strides[2]);
  return tensor;
}

Tensor as_batch(const Tensor& tensor) {
  return unsqueezed(tensor, dims_between(0, 3 - tensor.rank()));
}

}  // namespace

std::optional<MatmulOperands> MatmulOperands::of(const Program& program, const Matmul& matmul) {
  using Kind = Matmul::Kind;
  const bool is_vector = matmul.kind == Kind::Vector;
  if ((matmul.kind != Kind::Plain && matmul.kind != Kind::Adding && !is_vector) ||
      matmul.has_factors) {
    return std::nullopt;
  }
  const auto view = [&](ValueId id) { return as_batch(program.values[id]); };
  MatmulOperands x =
      is_vector ? MatmulOperands{view(matmul.b), view(matmul.a), view(matmul.result)}
                : MatmulOperands{view(matmul.a), swapped(view(matmul.b)), view(matmul.result)};
  const Shape& sizes = x.result.sizes;
  const Expr& k = x.weight.sizes[2];
  if (!is_float(x.result.dtype) || x.weight.elements() == 0 || x.result.elements() == 0 ||
      x.activation.sizes != Shape{sizes[0], sizes[1], k} ||
      x.weight.sizes != Shape{sizes[0], sizes[2], k}) {
    return std::nullopt;
  }
  if (matmul.bias != kNoValue) {
    if (program.values[matmul.bias].rank() > 3) return std::nullopt;
    x.bias = view(matmul.bias);
    for (int dim = 0; dim < 3; ++dim) {
      if (x.bias->sizes[dim] == 1) x.bias->strides[dim] = 0;
      if (x.bias->sizes[dim] != 1 && x.bias->sizes[dim] != sizes[dim]) return std::nullopt;
    }
  }
  return x;
}

MatmulOperands MatmulOperands::transposed() const {
  return {weight, activation, swapped(result), bias ? std::optional(swapped(*bias)) : std::nullopt,
          allows_tf32};
}

LoopNest matmul_nest(const Program& program, const MatmulOperands& x, const Expr& rows,
                     const LoopNest* prologue) {
  LoopNest nest{{x.result.sizes[0], rows, x.result.sizes[2], x.weight.sizes[2]}, 3, {}};
  Body& body = nest.body;
  const std::vector<Expr> axes = nest.axes();
  const Shape in_activation{axes[0], axes[1], axes[3]}, in_weight{axes[0], axes[2], axes[3]};
  const Shape in_result{axes[0], axes[1], axes[2]};
  const DType type = x.result.dtype;
  const auto access = [&](OpKind kind, const Tensor& tensor, const Shape& index, OpId value) {
    return body.add({.kind = kind,
                     .dtype = computed(type),
                     .args = {value, kNoOp, kNoOp},
                     .index = {offset_of(tensor, index)},
                     .ref = tensor.buffer,
                     .stored = type});
  };
  const OpId activation = access(OpKind::Load, x.activation, in_activation, kNoOp);
  OpId weight = kNoOp;
  if (prologue == nullptr) {
    weight = access(OpKind::Load, x.weight, in_weight, kNoOp);
  } else {
    const OpId stored = prologue->body[writes_of(prologue->body).front()].args[0];
    weight = Copier(prologue->body,
                    coordinates_in(program.type_of(x.weight.buffer), x.weight, in_weight))
                 .copy(stored, body);
    if (program.buffers[x.weight.buffer].rounds) weight = as_stored(body, weight, type);
  }
  OpId sum = body.add({.kind = OpKind::Reduce,
                       .dtype = computed(type),
                       .args = {body.apply(OpKind::Mul, activation, weight), kNoOp, kNoOp},
                       .ref = static_cast<int>(Reducer::Dot),
                       .stored = type,
                       .relaxed = x.allows_tf32 && type == DType::F32});
  if (x.bias) sum = body.apply(OpKind::Add, sum, access(OpKind::Load, *x.bias, in_result, kNoOp));
  access(OpKind::Store, x.result, in_result, sum);
  return nest;
}

std::optional<LoopNest> with_second_product(const LoopNest& first, const LoopNest& second) {
  const Expr& depth = second.extents.back();
  const std::optional<Contraction> shorter = Contraction::of(second);
  if (!shorter || !std::ranges::equal(first.outer(), second.outer()) ||
      !is_at_most(depth, first.extents.back())) {
    return std::nullopt;
  }
  LoopNest both = first;
  Body& body = both.body;
  const Expr rest = depth - 1 - both.axes()[both.rank() - 1];
  Copier copier(second.body, both.axes());
  for (OpId id = 0; id < second.body.size(); ++id) {
    Op op = copier.translate(id);
    const auto is_among = [&](const auto& ids) { return std::ranges::count(ids, id) > 0; };
    if (depth == first.extents.back() ||
        !(is_among(shorter->activations) || is_among(shorter->weights))) {
      copier.bind(id, body.add(std::move(op)));
      continue;
    }
    if (op.kind != OpKind::Load) return std::nullopt;
    const OpId inside = body.add({.kind = OpKind::Inside, .dtype = DType::Bool, .index = {rest}});
    const OpId zero = body.constant(op.dtype, 0);
    op.mask = inside;
    copier.bind(id, body.apply(OpKind::Select, inside, body.add(std::move(op)), zero));
  }
  return both;
}

}  // namespace ferrite
