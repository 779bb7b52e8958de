// Comparisons, selections and operations on bits.
#include <cmath>

#include "lower/ops/pointwise.h"

namespace ferrite {
namespace {

int category_of(DType type) { return is_float(type) ? 2 : static_cast<int>(is_integer(type)); }

struct Promotable {
  DType dtype = DType::Bool;
  int standing = 0;  // a number, then a tensor of no dimensions, then any other
};

Promotable promotable(const Builder& b, std::string_view name) {
  if (b.is_tensor(name)) return {b.tensor(name).dtype, b.tensor(name).rank() == 0 ? 1 : 2};
  const Argument& number = b.node()[name];
  if (number.as<bool>() != nullptr) return {DType::Bool, 0};
  return {number.as<Expr>() != nullptr ? DType::I64 : DType::F32, 0};
}

// torch.result_type: an operand of lower standing counts only if its category is higher.
DType common_type(const Builder& b) {
  Promotable high = promotable(b, "self");
  Promotable low = promotable(b, "other");
  if (high.standing == low.standing) return promote(high.dtype, low.dtype);
  if (high.standing < low.standing) std::swap(high, low);
  return category_of(low.dtype) > category_of(high.dtype) ? low.dtype : high.dtype;
}

Lowering comparison(OpKind kind, bool swapped = false) {
  return [kind, swapped](Builder& b) {
    const DType dtype = common_type(b);
    b.define([&](Point& p) {
      const Scalar left = p.exactly("self", dtype);
      const Scalar right = p.exactly("other", dtype);
      return swapped ? apply(kind, right, left) : apply(kind, left, right);
    });
  };
}

Lowering binary(OpKind kind) {
  return [kind](Builder& b) {
    const DType dtype = b.result_type().dtype;
    b.define(
        [&](Point& p) { return apply(kind, p.exactly("self", dtype), p.exactly("other", dtype)); });
  };
}

Lowering test_of_float(Scalar (*test)(Scalar)) {
  return [test](Builder& b) {
    const Tensor x = b.tensor("self");
    b.define([&](Point& p) { return is_float(x.dtype) ? test(p(x)) : p.constant(DType::Bool, 0); });
  };
}

// A count outside the type's width shifts every bit out.
Scalar shift(const Operands& x, OpKind kind) {
  if (!is_integer(x.dtype)) throw Unsupported("it shifts what is not an integer");
  const Scalar value = x["self"];
  const Scalar count = x["other"];
  const Scalar fits = (count >= 0) & (count < 8 * byte_size(x.dtype));
  const Scalar emptied = kind == OpKind::ShiftLeft ? value.like(0) : -(value < 0).to(x.dtype);
  return where(fits, apply(kind, value, where(fits, count, 0)), emptied);
}

bool may_be_nan(const Argument& number) {
  const auto* real = number.as<double>();
  return real != nullptr ? std::isnan(*real) : number.as<Argument::FloatBits>() != nullptr;
}

Scalar clamp(const Operands& x) {
  const Builder& b = x.builder;
  // A bound of NaN makes every result NaN, but `clamp` ignores a lone one that is a number.
  const bool is_lone = b.node().op == "aten.clamp.default" && b.has("min") != b.has("max");
  Scalar value = x["self"];
  for (const auto& [name, kind] : {std::pair{"min", OpKind::Max}, {"max", OpKind::Min}}) {
    if (!b.has(name)) continue;
    const Scalar bound = x.fitting(name);
    const Scalar bounded = apply(kind, value, bound);
    value = is_lone && may_be_nan(b.node()[name]) ? where(is_nan(bound), value, bounded) : bounded;
  }
  return value;
}

// NaN only if both are.
template <OpKind kExtreme>
Scalar extreme_of_numbers(const Operands& x) {
  const Scalar a = x["self"], b = x["other"];
  return where(is_nan(a), b, where(is_nan(b), a, apply(kExtreme, a, b)));
}

}  // namespace

void add_logic(Registry& r) {
  using enum OpKind;
  r.add_discontinuous("eq.Tensor eq.Scalar", comparison(Eq));
  r.add_discontinuous("ne.Tensor ne.Scalar", comparison(Ne));
  r.add_discontinuous("lt.Tensor lt.Scalar", comparison(Lt));
  r.add_discontinuous("le.Tensor le.Scalar", comparison(Le));
  r.add_discontinuous("gt.Tensor gt.Scalar", comparison(Lt, true));
  r.add_discontinuous("ge.Tensor ge.Scalar", comparison(Le, true));
  r.add("isnan", test_of_float(is_nan));
  r.add_discontinuous("isinf", test_of_float(is_infinite));

  r.add("maximum", binary(Max));
  r.add("minimum", binary(Min));
  r.add("fmax", pointwise(extreme_of_numbers<Max>));
  r.add("fmin", pointwise(extreme_of_numbers<Min>));
  r.add("clamp clamp.Tensor clamp_min clamp_min.Tensor clamp_max clamp_max.Tensor",
        pointwise(clamp));
  r.add("where.self", pointwise([](const Operands& x) {
          return where(x.flags("condition"), x.exactly("self"), x.exactly("other"));
        }));
  r.add("masked_fill.Scalar masked_fill.Tensor", pointwise([](const Operands& x) {
          return where(x.flags("mask"), x.fitting("value"), x["self"]);
        }));

  // A logical operator's result is bool, so its operands are tested against zero.
  r.add_discontinuous("logical_and", binary(And));
  r.add_discontinuous("logical_or", binary(Or));
  r.add_discontinuous("logical_xor", binary(Xor));
  r.add_discontinuous("logical_not bitwise_not",
                      pointwise([](const Operands& x) { return ~x["self"]; }));
  r.add("bitwise_and.Tensor bitwise_and.Scalar bitwise_and.Scalar_Tensor", binary(And));
  r.add("bitwise_or.Tensor bitwise_or.Scalar bitwise_or.Scalar_Tensor", binary(Or));
  r.add("bitwise_xor.Tensor bitwise_xor.Scalar bitwise_xor.Scalar_Tensor", binary(Xor));
  r.add(
      "bitwise_left_shift.Tensor bitwise_left_shift.Tensor_Scalar __lshift__.Tensor "
      "__lshift__.Scalar",
      pointwise([](const Operands& x) { return shift(x, ShiftLeft); }));
  r.add(
      "bitwise_right_shift.Tensor bitwise_right_shift.Tensor_Scalar __rshift__.Tensor "
      "__rshift__.Scalar",
      pointwise([](const Operands& x) { return shift(x, ShiftRight); }));
}

}  // namespace ferrite
