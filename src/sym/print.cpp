#include "support/text.h"
#include "sym/expr.h"

namespace ferrite {
namespace {

std::string operand(const Expr& expr) {
  return expr.is_constant() || expr.as_atom() != nullptr ? cat(expr) : cat("(", expr, ")");
}

std::string atom_text(const AtomNode& atom) {
  switch (atom.kind) {
    case AtomKind::Symbol: return cat("s", atom.id);
    case AtomKind::Axis: return cat("i", atom.id);
    case AtomKind::Loaded: return cat("%", atom.id);
    case AtomKind::FloorDiv: return cat("(", operand(atom.a), " // ", operand(atom.b), ")");
    case AtomKind::Mod: return cat("(", operand(atom.a), " % ", operand(atom.b), ")");
    case AtomKind::Min: return cat("min(", atom.a, ", ", atom.b, ")");
    case AtomKind::Max: return cat("max(", atom.a, ", ", atom.b, ")");
  }
  return {};
}

}  // namespace

void append(std::string& out, const Expr& expr) {
  std::vector<std::string> parts;
  for (const Term& term : expr.terms()) {
    std::vector<std::string> factors;
    if (term.coefficient != 1) factors.push_back(cat(term.coefficient));
    for (const Atom& atom : term.factors) factors.push_back(atom_text(*atom));
    parts.push_back(join(factors, "*"));
  }
  if (expr.constant() != 0 || parts.empty()) parts.push_back(cat(expr.constant()));
  out += join(parts, " + ");
}

}  // namespace ferrite
