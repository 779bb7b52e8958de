#pragma once

#include "ir/program.h"
#include "lower/scalar.h"

namespace ferrite {

class Builder;

// One point of an iteration space, at which a lowering reads, computes and writes.
class Point {
 public:
  Point(Builder& builder, Formulas& formulas, Shape index, Shape extents = {})
      : builder_(builder),
        formulas_(formulas),
        index_(std::move(index)),
        extents_(std::move(extents)) {}

  const Shape& index() const { return index_; }
  const Expr& operator[](int dim) const { return index_[dim]; }
  // The index with one coordinate changed.
  Shape with(int dim, const Expr& coordinate) const;
  // Another point in the same body.
  Point moved_to(Shape index, Shape extents = {}) const {
    return {builder_, formulas_, std::move(index), std::move(extents)};
  }

  // Tensors broadcast against the point's trailing coordinates, and are required to fit them.
  Scalar operator()(const Tensor& tensor);
  // Without a mask, the tensor is required to be as long as each axis that indexes it.
  Scalar at(const Tensor& tensor, const Shape& index, Scalar mask = {});
  // The node's argument, a tensor or a number, as an operand of type `type`. A number keeps more
  // precision than a half type has; `exactly` rounds it.
  Scalar operator()(std::string_view name, DType type);
  Scalar exactly(std::string_view name, DType type);
  // The argument as an operand, but a number out of the type's range is left to PyTorch, which
  // raises.
  Scalar fitting(std::string_view name, DType type);
  Scalar number(const Argument& argument, DType type);

  Scalar constant(DType type, double value);
  Scalar value_of(const Expr& expr, DType type = DType::I64);
  Scalar nonnegative(const Expr& expr);
  Scalar within(const Expr& coordinate, const Expr& size);
  Scalar add(const Op& op) { return {formulas_, formulas_.body.add(op)}; }
  // Forbids approximating the result, even if it ends in a half type.
  void be_strict() { formulas_.relaxed = false; }

  // A computed index as a coordinate; it is an error at run time if it is not in [0, size).
  Expr checked(Scalar index, const Expr& size, Scalar mask = {});
  // Likewise for one of the lowering's own, whose check may be dropped with its reader.
  Expr coordinate(Scalar index, const Expr& size);
  Scalar checked_divisor(Scalar divisor);
  Scalar checked_probability(Scalar value);

  void store(const Tensor& tensor, const Shape& index, Scalar value, Scalar mask = {});
  Scalar accumulate(const Tensor& tensor, const Shape& index, Scalar value, Scalar mask = {});
  // For a tensor that starts as +0, so that adding a zero changes nothing and may be left out.
  void accumulate_on_zeros(const Tensor& tensor, const Shape& index, Scalar value,
                           Scalar mask = {});
  void keep_greater(const Tensor& tensor, const Shape& index, Scalar value, Scalar mask = {});

 private:
  Scalar read(const Tensor& tensor, const Shape& index, Scalar mask);
  void require_room(const Tensor& tensor, const Shape& index);
  Scalar write(OpKind kind, const Tensor& tensor, const Shape& index, Scalar value, Scalar mask,
               bool relaxed = false);

  Builder& builder_;
  Formulas& formulas_;
  Shape index_;
  Shape extents_;  // of the iteration space, if they are known
};

}  // namespace ferrite
