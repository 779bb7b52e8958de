#pragma once

#include <functional>

#include "codegen/source.h"
#include "ir/op.h"

// The scalar body as C++ text, shared by the targets that emit a dialect of it. The helpers it
// calls are defined in each target's prelude, and types go by name_of(DType).
namespace ferrite {

// Prints index expressions in the type `idx`, turning each symbolic size into a parameter.
// Calls index_min, index_max, index_floor_div, index_floor_mod and, with narrow indices,
// index_div(x, reciprocal) and index_mod(x, reciprocal, d) for x >= 0. `uidx` is unsigned `idx`.
class IndexPrinter {
 public:
  // The variable, of type `idx`, that holds an axis or a loaded index.
  using Names = std::function<std::string(const AtomNode& leaf)>;

  explicit IndexPrinter(bool narrow) : narrow_(narrow) {}

  std::string print(const Expr& expr, const Names& names);
  // A size as an `idx`, and as the full i64.
  std::string size(const Expr& size);
  std::string wide_size(const Expr& size);
  // The text of a division, whose dividend is already text and is not negative.
  std::string quotient(const std::string& dividend, const Expr& divisor);
  std::string remainder(const std::string& dividend, const Expr& divisor);

  // Parameter i is named p<i> and has type i64.
  const std::vector<Parameter>& parameters() const { return parameters_; }

 private:
  std::string parameter(const Parameter& wanted);
  std::string atom(const AtomNode& atom, const Names& names);

  bool narrow_;
  std::vector<Parameter> parameters_;
};

std::string literal(const Op& constant);

// The value of an arithmetic, Bits, Cast or Round operation. Calls name_of(op.kind), with the
// suffix _relaxed for a relaxed f32 Div, Exp, Tanh, Rsqrt or NormalCdf; and convert<T>,
// reinterpret<T>, round_f16 and round_bf16.
std::string expression(const Op& op, const std::function<std::string(OpId)>& operand);

// Wrap a value read from memory in widen_<type>, and one to be written in narrow_<type>, if that
// is not the type that it is computed in. Other types pass as they are.
std::string widened(DType stored, const std::string& raw);
std::string narrowed(DType stored, const std::string& value);

}  // namespace ferrite
