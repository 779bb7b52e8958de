#include "codegen/scalar.h"

#include <algorithm>
#include <charconv>
#include <cmath>

#include "support/error.h"
#include "sym/bounds.h"
#include "sym/polynomial.h"

namespace ferrite {
namespace {

std::string integer_literal(int64_t value) {
  if (value == kNoLowerBound) return "(-9223372036854775807LL - 1)";
  return cat(value, std::abs(value) > std::numeric_limits<int32_t>::max() ? "LL" : "");
}

std::string float_literal(DType type, double value) {
  if (!std::isfinite(value)) {
    const char* name = std::isnan(value) ? "not_a_number" : "infinity";
    return cat(value < 0 ? "-" : "", name, "<", name_of(type), ">()");
  }
  std::array<char, 32> digits{};
  char* const last = digits.data() + digits.size();
  const auto result = type == DType::F32
                          ? std::to_chars(digits.data(), last, static_cast<float>(value))
                          : std::to_chars(digits.data(), last, value);
  std::string text(digits.data(), result.ptr);
  if (text.find_first_of(".e") == std::string::npos) text += ".0";
  return type == DType::F32 ? text + "f" : text;
}

const char* infix_symbol(const Op& op) {
  if (!is_float(op.dtype)) return nullptr;
  switch (op.kind) {
    case OpKind::Add: return " + ";
    case OpKind::Sub: return " - ";
    case OpKind::Mul: return " * ";
    default: return nullptr;
  }
}

bool has_relaxed_form(const Op& op) {
  static constexpr std::array kKinds{OpKind::Div, OpKind::Exp, OpKind::Tanh, OpKind::Rsqrt,
                                     OpKind::NormalCdf};
  return op.relaxed && op.dtype == DType::F32 &&
         std::find(kKinds.begin(), kKinds.end(), op.kind) != kKinds.end();
}

}  // namespace

std::string IndexPrinter::parameter(const Parameter& wanted) {
  const auto known = std::find(parameters_.begin(), parameters_.end(), wanted);
  const auto position = known - parameters_.begin();
  if (known == parameters_.end()) parameters_.push_back(wanted);
  return cat("p", position);
}

std::string IndexPrinter::wide_size(const Expr& size) {
  return size.is_constant() ? integer_literal(size.constant()) : parameter({size});
}

std::string IndexPrinter::size(const Expr& size) {
  return size.is_constant() ? wide_size(size) : cat("idx(", wide_size(size), ")");
}

std::string IndexPrinter::quotient(const std::string& dividend, const Expr& divisor) {
  if (divisor == 1) return cat("idx(", dividend, ")");
  if (narrow_ && !divisor.is_constant()) {
    return cat("index_div(", dividend, ", ", parameter({divisor, true}), ")");
  }
  return cat("idx(uidx(", dividend, ") / uidx(", size(divisor), "))");
}

std::string IndexPrinter::remainder(const std::string& dividend, const Expr& divisor) {
  if (divisor == 1) return "0";
  if (narrow_ && !divisor.is_constant()) {
    return cat("index_mod(", dividend, ", ", parameter({divisor, true}), ", ", size(divisor), ")");
  }
  return cat("idx(uidx(", dividend, ") % uidx(", size(divisor), "))");
}

std::string IndexPrinter::atom(const AtomNode& atom, const Names& names) {
  if (atom.is_leaf()) return names(atom);
  const std::string a = print(atom.a, names);
  const auto call = [&](const char* function) {
    return cat(function, "(", a, ", ", print(atom.b, names), ")");
  };
  switch (atom.kind) {
    case AtomKind::Min: return call("index_min");
    case AtomKind::Max: return call("index_max");
    case AtomKind::Mod:
      return is_nonnegative(atom.a) ? remainder(a, atom.b) : call("index_floor_mod");
    default: return is_nonnegative(atom.a) ? quotient(a, atom.b) : call("index_floor_div");
  }
}

std::string IndexPrinter::print(const Expr& expr, const Names& names) {
  const Decomposition parts = decompose(expr);
  std::vector<std::string> summands;
  for (const auto& [coefficient, variable] : parts.summands) {
    std::vector<std::string> factors;
    for (const Atom& factor : variable.terms()[0].factors) factors.push_back(atom(*factor, names));
    if (coefficient != 1) factors.push_back(size(coefficient));
    summands.push_back(join(factors, " * "));
  }
  if (parts.offset != 0 || summands.empty()) summands.push_back(size(parts.offset));
  return join(summands, " + ");
}

std::string literal(const Op& constant) {
  if (constant.dtype == DType::Bool) return constant.integer != 0 ? "true" : "false";
  if (is_float(constant.dtype)) return float_literal(constant.dtype, constant.real);
  return cat(name_of(constant.dtype), "(", integer_literal(constant.integer), ")");
}

std::string expression(const Op& op, const std::function<std::string(OpId)>& operand) {
  std::vector<std::string> operands;
  for (const OpId arg : op.args) {
    if (arg != kNoOp) operands.push_back(operand(arg));
  }
  if (const char* symbol = infix_symbol(op)) return join(operands, symbol);
  std::string function;
  switch (op.kind) {
    case OpKind::Bits: function = cat("reinterpret<", name_of(op.dtype), ">"); break;
    case OpKind::Cast: function = cat("convert<", name_of(op.dtype), ">"); break;
    case OpKind::Round: function = cat("round_", name_of(op.stored)); break;
    default:
      FERRITE_ASSERT(op.is_arithmetic(), name_of(op.kind));
      function = cat(name_of(op.kind), has_relaxed_form(op) ? "_relaxed" : "");
  }
  return cat(function, "(", join(operands), ")");
}

std::string widened(DType stored, const std::string& raw) {
  return computed(stored) != stored ? cat("widen_", name_of(stored), "(", raw, ")") : raw;
}

std::string narrowed(DType stored, const std::string& value) {
  return is_narrow_float(stored) ? cat("narrow_", name_of(stored), "(", value, ")") : value;
}

}  // namespace ferrite
