#include "lower/point.h"

#include "ir/layout.h"
#include "lower/builder.h"
#include "lower/index_checks.h"
#include "support/text.h"
#include "sym/bounds.h"

namespace ferrite {
namespace {

constexpr int64_t kLargestHalf = 65504;

}  // namespace

Shape Point::with(int dim, const Expr& coordinate) const {
  Shape index = index_;
  if (!index.empty()) index[dim] = coordinate;
  return index;
}

Scalar Point::operator()(const Tensor& tensor) {
  if (extents_.size() < tensor.sizes.size()) return at(tensor, index_);
  builder_.require_broadcast(tensor, extents_);
  Shape index = index_;
  const size_t first = index.size() - tensor.rank();
  for (int dim = 0; dim < tensor.rank(); ++dim) {
    const Expr& size = tensor.sizes[dim];
    if (size == extents_[first + dim] || size == 1) continue;
    // A symbolic size may turn out to be 1, and then broadcasts.
    if (!is_at_most(2, size)) index[first + dim] = index[first + dim] * min(max(size - 1, 0), 1);
  }
  return read(tensor, index, {});
}

Scalar Point::at(const Tensor& tensor, const Shape& index, Scalar mask) {
  if (mask.id() == kNoOp) require_room(tensor, index);
  return read(tensor, index, mask);
}

void Point::require_room(const Tensor& tensor, const Shape& index) {
  if (index.size() < tensor.sizes.size()) throw Unsupported("an operand has too many dimensions");
  for (int dim = 0; dim < tensor.rank(); ++dim) {
    const AtomNode* axis = index[index.size() - tensor.rank() + dim].as_atom();
    const Expr& size = tensor.sizes[dim];
    if (axis == nullptr || axis->kind != AtomKind::Axis || size == 1 || size == axis->b) continue;
    builder_.require({cat("the extent taken of ", builder_.describe(tensor, dim)), axis->b,
                      min(axis->b, 0), size});
  }
}

Scalar Point::read(const Tensor& tensor, const Shape& index, Scalar mask) {
  if (tensor.device != builder_.device()) {
    return number(builder_.item_of(tensor), tensor.dtype);
  }
  if (index.size() < tensor.sizes.size()) throw Unsupported("an operand has too many dimensions");
  Shape own(index.end() - tensor.rank(), index.end());
  for (int dim = 0; dim < tensor.rank(); ++dim) {
    if (tensor.sizes[dim] == 1) own[dim] = 0;
  }
  Op op{.kind = OpKind::Load,
        .dtype = computed(tensor.dtype),
        .mask = mask.id(),
        .ref = tensor.buffer,
        .stored = tensor.dtype};
  if (const TensorType* defined = builder_.layout_if_defined(tensor.buffer)) {
    op.kind = OpKind::Read;
    op.index = coordinates_in(*defined, tensor, own);
  }
  op.index.push_back(offset_of(tensor, own));
  return {formulas_, after_checks(formulas_.body, add(op).id(), index)};
}

Scalar Point::operator()(std::string_view name, DType type) {
  if (!builder_.is_tensor(name)) return number(builder_.node()[name], type);
  const Tensor tensor = builder_.tensor(name);
  const Scalar value = (*this)(tensor);
  return tensor.dtype == type || tensor.rank() == 0 ? value.to(type) : value.rounded_to(type);
}

Scalar Point::exactly(std::string_view name, DType type) {
  const Scalar value = (*this)(name, type);
  const bool is_exact = builder_.is_tensor(name) && builder_.tensor(name).dtype == type;
  return is_exact ? value : value.rounded_to(type);
}

Scalar Point::fitting(std::string_view name, DType type) {
  const Argument& argument = builder_.node()[name];
  const auto* real = argument.as<double>();
  const auto* whole = argument.as<Expr>();
  if ((real != nullptr && !is_in_range(*real, type)) ||
      (whole != nullptr && whole->is_constant() &&
       !is_in_range(static_cast<double>(whole->constant()), type))) {
    throw Unsupported("a number is out of its type's range");
  }
  if (whole != nullptr && !whole->is_constant()) {
    const std::string subject = cat("`", name, "`, which must fit in ", name_of(type), ",");
    if (type == DType::F16) builder_.require({subject, *whole, -kLargestHalf, kLargestHalf});
    if (is_integer(type) && type != DType::I64) {
      // PyTorch lets a negative number wrap in an unsigned type.
      const int64_t most = highest_integer(type);
      builder_.require({subject, *whole, type == DType::U8 ? -most : lowest_integer(type), most});
    }
  }
  return exactly(name, type);
}

Scalar Point::number(const Argument& argument, DType type) {
  if (const auto* flag = argument.as<bool>()) return constant(type, *flag ? 1 : 0);
  if (const auto* size = argument.as<Expr>()) return value_of(*size, type);
  if (const auto* real = argument.as<double>()) return constant(DType::F64, *real).to(type);
  const auto* real = argument.as<Argument::FloatBits>();
  if (real == nullptr) throw Unsupported("an operand is not a real number");
  return value_of(real->bits).reinterpreted(DType::F64).to(type);
}

Scalar Point::constant(DType type, double value) {
  return {formulas_, formulas_.body.constant(computed(type), value)};
}

Scalar Point::value_of(const Expr& expr, DType type) {
  return add({.kind = OpKind::Index, .dtype = DType::I64, .index = {expr}}).to(type);
}

Scalar Point::nonnegative(const Expr& expr) {
  return add({.kind = OpKind::Inside, .dtype = DType::Bool, .index = {expr}});
}

Scalar Point::within(const Expr& coordinate, const Expr& size) {
  return nonnegative(coordinate) & nonnegative(size - 1 - coordinate);
}

Expr Point::checked(Scalar index, const Expr& size, Scalar mask) {
  // After a fault the kernel goes on with element 0, which has to exist.
  if (size == 0) throw Unsupported("the indexed dimension is empty");
  // Masked indices are the lowering's own, not the program's.
  const int64_t tag = mask.id() == kNoOp ? builder_.new_check_tag() : 0;
  const Scalar check = add({.kind = OpKind::CheckIndex,
                            .dtype = DType::I64,
                            .args = {index.to(DType::I64).id(), kNoOp, kNoOp},
                            .mask = mask.id(),
                            .index = {size},
                            .integer = tag});
  return Expr::loaded(check.id(), size);
}

Expr Point::coordinate(Scalar index, const Expr& size) {
  return checked(index, size, constant(DType::Bool, 1));
}

// Only on the CPU does eager raise.
Scalar Point::checked_divisor(Scalar divisor) {
  return add({.kind = OpKind::CheckDivisor,
              .dtype = divisor.dtype(),
              .args = {divisor.id(), kNoOp, kNoOp},
              .integer = builder_.device().is_host() ? builder_.new_check_tag() : 0});
}

Scalar Point::checked_probability(Scalar value) {
  return add({.kind = OpKind::CheckProbability,
              .dtype = value.dtype(),
              .args = {value.id(), kNoOp, kNoOp},
              .integer = builder_.new_check_tag()});
}

Scalar Point::write(OpKind kind, const Tensor& tensor, const Shape& index, Scalar value,
                    Scalar mask, bool relaxed) {
  if (mask.id() == kNoOp) require_room(tensor, index);
  const Expr offset = offset_of(tensor, index);
  const OpId written = after_checks(formulas_.body, value.to(tensor.dtype).id(), index, offset);
  return add({.kind = kind,
              .dtype = computed(tensor.dtype),
              .args = {written, kNoOp, kNoOp},
              .mask = mask.id(),
              .index = {offset},
              .ref = tensor.buffer,
              .stored = tensor.dtype,
              .relaxed = relaxed});
}

void Point::store(const Tensor& tensor, const Shape& index, Scalar value, Scalar mask) {
  write(OpKind::Store, tensor, index, value, mask);
}

Scalar Point::accumulate(const Tensor& tensor, const Shape& index, Scalar value, Scalar mask) {
  return write(OpKind::AtomicAdd, tensor, index, value, mask);
}

void Point::accumulate_on_zeros(const Tensor& tensor, const Shape& index, Scalar value,
                                Scalar mask) {
  write(OpKind::AtomicAdd, tensor, index, value, mask, is_float(tensor.dtype));
}

void Point::keep_greater(const Tensor& tensor, const Shape& index, Scalar value, Scalar mask) {
  write(OpKind::AtomicMax, tensor, index, value, mask);
}

}  // namespace ferrite
