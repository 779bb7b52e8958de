#include "targets/triton/emit/kernel_text.h"

#include <algorithm>

#include "sym/bounds.h"
#include "sym/polynomial.h"
#include "targets/triton/emit/arithmetic.h"

namespace ferrite::triton {
namespace {

std::string grouped(const std::string& text) {
  return text.find(' ') == std::string::npos ? text : cat("(", text, ")");
}

}  // namespace

std::string KernelText::argument(const Expr& size, bool wide) {
  const auto known = std::ranges::find_if(arguments, [&](const Argument& one) {
    return one.size == size && one.wide == wide && one.name.starts_with('n');
  });
  if (known != arguments.end()) return known->name;
  return arguments.emplace_back(cat("n", arguments.size()), size, wide).name;
}

std::string KernelText::size(const Expr& size) {
  return size.is_constant() ? cat(size.constant()) : argument(size, !narrow);
}

std::string KernelText::wide_size(const Expr& size) {
  if (size.is_constant()) return cat("tl.full([], ", size.constant(), ", tl.int64)");
  return argument(size, true);
}

std::string KernelText::passed(const std::string& name, const Expr& size) {
  return arguments.emplace_back(name, size, !narrow).name;
}

std::string KernelText::as_index(const std::string& value) const {
  return narrow ? value : value + ".to(tl.int64)";
}

std::string KernelText::atom(const AtomNode& atom) {
  if (atom.kind == AtomKind::Axis)
    return cat("i", atom.id, ((mapping->tiled >> atom.id) & 1) != 0 ? suffix : "");
  if (atom.kind == AtomKind::Loaded) {
    const DType type = nest.body[atom.id].dtype;
    return converted(variable(atom.id), type, narrow ? DType::I32 : DType::I64);
  }
  const std::string a = index(atom.a);
  const std::string b = index(atom.b);
  const auto call = [&](const char* function) { return cat(function, "(", a, ", ", b, ")"); };
  const auto infix = [&](const char* symbol) { return cat("(", grouped(a), symbol, b, ")"); };
  switch (atom.kind) {
    case AtomKind::Min: return call("tl.minimum");
    case AtomKind::Max: return call("tl.maximum");
    // Triton's operators round towards zero.
    case AtomKind::Mod: return is_nonnegative(atom.a) ? infix(" % ") : call("floor_mod");
    default: return is_nonnegative(atom.a) ? infix(" // ") : call("floor_div");
  }
}

std::string KernelText::index(const Expr& expr) {
  const Decomposition parts = decompose(expr);
  std::vector<std::string> summands;
  for (const auto& [coefficient, product] : parts.summands) {
    std::vector<std::string> factors;
    for (const Atom& factor : product.terms()[0].factors) factors.push_back(atom(*factor));
    if (coefficient != 1) factors.push_back(size(coefficient));
    summands.push_back(join(factors, " * "));
  }
  if (parts.offset != 0 || summands.empty()) summands.push_back(size(parts.offset));
  return join(summands, " + ");
}

// A masked tile may start before its buffer, which Ascend's compiler refuses if it can tell.
std::string KernelText::offset(const Expr& expr) {
  const Expr start = decompose(expr).offset;
  if (description.dialect != Family::Ascend || !start.is_constant() || start.constant() >= 0)
    return index(expr);
  return cat(index(expr - start), " - ", argument(-start, !narrow));
}

// Triton sees a range, which keeps accesses wide, only in an index compared by < or >= with a size.
std::string KernelText::inside(const Expr& expr) {
  if (expr.is_size()) return cat(wide_size(expr), " >= 0");
  const Decomposition parts = decompose(expr);
  const Expr varying = expr - parts.offset;
  if (is_nonnegative(-parts.summands[0].coefficient)) {
    const std::string left = index(-varying);
    return cat(left, " < ", size(parts.offset + 1));
  }
  const std::string left = index(varying);
  return cat(left, " >= ", size(-parts.offset));
}

std::string KernelText::conjunction(uint64_t axes, const char* prefix, OpId condition) const {
  std::vector<std::string> terms;
  for (int axis = 0; axis < mapping->axes.size(); ++axis) {
    if (((axes >> axis) & 1) != 0 && mapping->axes[axis].masked)
      terms.push_back(cat(prefix, axis, suffix));
  }
  if (condition != kNoOp) terms.push_back(variable(condition));
  return join(terms, " & ");
}

std::string KernelText::mask(uint64_t axes, OpId condition) const {
  return conjunction(axes, "m", condition);
}

std::string KernelText::selector(uint64_t axes) const {
  const bool on_npu = description.family == Family::Ascend;
  return conjunction(axes, on_npu ? "keep" : "m", kNoOp);
}

std::string KernelText::broadcast(const std::string& value, uint64_t from, uint64_t to) const {
  if ((to & ~from & mapping->tiled) == 0) return value;
  return cat("tl.broadcast_to(", value, ", [", join(mapping->shape(to)), "])");
}

}  // namespace ferrite::triton
