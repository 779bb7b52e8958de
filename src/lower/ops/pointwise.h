#pragma once

#include "lower/registry.h"

namespace ferrite {

// The operands of a pointwise operator at one point, by name and in the result's type.
class Operands {
 public:
  Operands(Builder& builder, Point& point, DType dtype)
      : builder(builder), point(point), dtype(dtype) {}

  Scalar operator[](std::string_view name) const { return point(name, dtype); }
  Scalar exactly(std::string_view name) const { return point.exactly(name, dtype); }
  Scalar fitting(std::string_view name) const { return point.fitting(name, dtype); }
  Scalar flags(std::string_view name) const { return point(name, DType::Bool); }

  Builder& builder;
  Point& point;
  DType dtype;
};

inline Lowering pointwise(Scalar (*formula)(const Operands&)) {
  return [formula](Builder& b) {
    b.define([&](Point& p) { return formula(Operands(b, p, b.result_type().dtype)); });
  };
}

}  // namespace ferrite
