#include "targets/triton/emit/arithmetic.h"

#include <charconv>
#include <cmath>

#include "support/error.h"

namespace ferrite::triton {
namespace {

const char* infix_symbol(const Op& op) {
  const bool on_flags = op.dtype == DType::Bool;
  switch (op.kind) {
    case OpKind::Add: return " + ";
    case OpKind::Sub: return " - ";
    case OpKind::Mul: return " * ";
    case OpKind::Min: return on_flags ? " & " : nullptr;
    case OpKind::Max: return on_flags ? " | " : nullptr;
    case OpKind::Eq: return " == ";
    case OpKind::Ne: return " != ";
    case OpKind::Lt: return " < ";
    case OpKind::Le: return " <= ";
    case OpKind::And: return " & ";
    case OpKind::Or: return " | ";
    case OpKind::Xor: return " ^ ";
    case OpKind::ShiftLeft: return " << ";
    case OpKind::ShiftRight: return " >> ";
    default: return nullptr;
  }
}

// A GPU's own division, root and exponential are approximate, so strict ones go to its library.
std::string function_name(const Op& op, Family dialect) {
  const bool on_npu = dialect == Family::Ascend;
  const bool single = op.dtype == DType::F32;
  const bool hurries = op.relaxed && single && !on_npu;
  const std::string_view name = name_of(op.kind).substr(2);  // after "f_"
  switch (op.kind) {
    case OpKind::Abs: return "tl.abs";
    case OpKind::Min: return "least_of";
    case OpKind::Max: return "greatest_of";
    case OpKind::Select: return "tl.where";
    case OpKind::TruncDiv: return "trunc_div";
    case OpKind::TruncRem: return "trunc_rem";
    case OpKind::Div: return "tl.div_rn";
    case OpKind::Fma: return "tl.fma";
    case OpKind::Rint: return "libdevice.nearbyint";
    case OpKind::Sqrt: return single && !on_npu ? "tl.sqrt_rn" : "tl.sqrt";
    case OpKind::Tanh: return hurries ? "tanh_relaxed" : "libdevice.tanh";
    case OpKind::NormalCdf: return hurries ? "normal_cdf_relaxed" : "normal_cdf";
    case OpKind::Floor:
    case OpKind::Ceil:
    case OpKind::Erf: return cat("tl.", name);
    case OpKind::Rsqrt:
    case OpKind::Exp:
    case OpKind::Exp2: return cat(on_npu || hurries ? "tl." : "libdevice.", name);
    case OpKind::Log:
    case OpKind::Log2:
    case OpKind::Sin:
    case OpKind::Cos: return cat(on_npu ? "tl." : "libdevice.", name);
    default:
      FERRITE_ASSERT(op.kind >= OpKind::Fmod, name_of(op.kind));
      return cat("libdevice.", name);
  }
}

}  // namespace

std::string type_name(DType type) {
  static constexpr std::array kNames{"int1",  "uint8",   "int8",     "int16",   "int32",
                                     "int64", "float16", "bfloat16", "float32", "float64"};
  return cat("tl.", kNames[static_cast<size_t>(type)]);
}

std::string number(DType type, double real, int64_t integer) {
  if (!is_float(type)) return cat(integer);
  if (std::isnan(real)) return "float(\"nan\")";
  if (std::isinf(real)) return real < 0 ? "float(\"-inf\")" : "float(\"inf\")";
  std::array<char, 32> digits{};
  char* const last = digits.data() + digits.size();
  // Python reads a double, and the shortest digits of a float may round twice to another.
  std::string text(digits.data(), std::to_chars(digits.data(), last, static_cast<float>(real)).ptr);
  double read = 0;
  std::from_chars(text.data(), text.data() + text.size(), read);
  if (type != DType::F32 || static_cast<float>(read) != static_cast<float>(real)) {
    text.assign(digits.data(), std::to_chars(digits.data(), last, real).ptr);
  }
  return text.find_first_of(".e") == std::string::npos ? text + ".0" : text;
}

std::string constant(const Op& op) {
  // Triton takes any zero for a positive one.
  const bool negative_zero = is_float(op.dtype) && op.real == 0 && std::signbit(op.real);
  return cat("tl.full([], ", number(op.dtype, negative_zero ? 0 : op.real, op.integer), ", ",
             type_name(op.dtype), ")", negative_zero ? " * -1.0" : "");
}

std::string converted(const std::string& value, DType from, DType to) {
  if (from == to) return value;
  if (to == DType::Bool) return cat(value, " != 0");
  // A float becomes a small integer by way of a wide one, as in eager.
  const bool by_way_of_wide = is_float(from) && is_integer(to) && byte_size(to) < 4;
  return cat(value, by_way_of_wide ? ".to(tl.int64)" : "", ".to(", type_name(to), ")");
}

std::string arithmetic(const KernelText& kernel, const Op& op) {
  const Family dialect = kernel.description.dialect;
  std::vector<std::string> operands;
  for (const OpId arg : op.args) {
    if (arg != kNoOp) operands.push_back(kernel.variable(arg));
  }
  const std::string& x = operands.at(0);
  switch (op.kind) {
    case OpKind::Bits: return cat(x, ".to(", type_name(op.dtype), ", bitcast=True)");
    case OpKind::Cast: return converted(x, kernel.nest.body[op.args[0]].dtype, op.dtype);
    case OpKind::Round: return cat(x, ".to(", type_name(op.stored), ").to(tl.float32)");
    // Triton's minus subtracts from zero, which loses the sign of a zero.
    case OpKind::Neg: return is_float(op.dtype) ? cat(x, " * -1.0") : cat("-", x);
    case OpKind::Not: return cat("~", x);
    case OpKind::Div:
      if (op.relaxed || op.dtype != DType::F32 || dialect == Family::Ascend) {
        return join(operands, " / ");
      }
      break;
    default:
      if (const char* symbol = infix_symbol(op)) return join(operands, symbol);
  }
  return cat(function_name(op, dialect), "(", join(operands), ")");
}

}  // namespace ferrite::triton
