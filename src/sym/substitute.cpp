#include "sym/substitute.h"

#include <algorithm>
#include <cmath>

#include "support/error.h"
#include "support/integer.h"

namespace ferrite {
namespace {

constexpr int64_t kNominalSize = 512;

int64_t evaluate_atom(const AtomNode& atom, std::span<const int64_t> symbols) {
  if (atom.kind == AtomKind::Symbol) return symbols[atom.id];
  const int64_t a = evaluate(atom.a, symbols);
  const int64_t b = evaluate(atom.b, symbols);
  switch (atom.kind) {
    case AtomKind::FloorDiv: return floor_quotient(a, b);
    case AtomKind::Mod: return floor_remainder(a, b);
    case AtomKind::Min: return std::min(a, b);
    case AtomKind::Max: return std::max(a, b);
    default: throw InternalError("only a size can be evaluated");
  }
}

double nominal_atom(const AtomNode& atom) {
  switch (atom.kind) {
    case AtomKind::Symbol:
      return static_cast<double>(std::clamp(kNominalSize, atom.a.constant(), atom.b.constant()));
    case AtomKind::FloorDiv: return std::floor(nominal(atom.a) / std::max(nominal(atom.b), 1.0));
    case AtomKind::Min: return std::min(nominal(atom.a), nominal(atom.b));
    case AtomKind::Max: return std::max(nominal(atom.a), nominal(atom.b));
    default: return nominal(atom.b) / 2;
  }
}

}  // namespace

Expr Substitution::operator()(const Expr& expr) {
  if (expr.is_constant()) return expr;
  if (const auto known = done_.find(expr); known != done_.end()) return known->second;
  Expr sum = expr.constant();
  for (const Term& term : expr.terms()) {
    Expr part = term.coefficient;
    for (const Atom& atom : term.factors) part = part * replace(atom);
    sum = sum + part;
  }
  return done_.emplace(expr, recombine(sum)).first->second;
}

Expr Substitution::replace(const Atom& atom) {
  if (atom->is_leaf()) {
    if (std::optional<Expr> value = rule_(*atom)) return *value;
  }
  const Expr a = (*this)(atom->a);
  const Expr b = (*this)(atom->b);
  if (a == atom->a && b == atom->b) return Expr(atom);
  switch (atom->kind) {
    case AtomKind::FloorDiv: return floor_div(a, b);
    case AtomKind::Mod: return mod(a, b);
    case AtomKind::Min: return min(a, b);
    case AtomKind::Max: return max(a, b);
    default: return raw_atom(atom->kind, atom->id, a, b);
  }
}

Expr substitute_axis(const Expr& expr, int axis, const Expr& value) {
  if (!expr.uses_axis(axis)) return expr;
  return Substitution([&](const AtomNode& leaf) -> std::optional<Expr> {
    if (leaf.kind == AtomKind::Axis && leaf.id == axis) return value;
    return std::nullopt;
  })(expr);
}

void for_each_atom(const Expr& expr, const std::function<void(const AtomNode&)>& visit) {
  for (const Term& term : expr.terms()) {
    for (const Atom& atom : term.factors) {
      visit(*atom);
      for_each_atom(atom->a, visit);
      for_each_atom(atom->b, visit);
    }
  }
}

int64_t evaluate(const Expr& size, std::span<const int64_t> symbols) {
  // Unsigned, so that an integer argument that overflows wraps as it would in a tensor.
  auto sum = static_cast<uint64_t>(size.constant());
  for (const Term& term : size.terms()) {
    auto part = static_cast<uint64_t>(term.coefficient);
    for (const Atom& atom : term.factors) part *= evaluate_atom(*atom, symbols);
    sum += part;
  }
  return static_cast<int64_t>(sum);
}

double nominal(const Expr& size) {
  auto sum = static_cast<double>(size.constant());
  for (const Term& term : size.terms()) {
    auto part = static_cast<double>(term.coefficient);
    for (const Atom& atom : term.factors) part *= nominal_atom(*atom);
    sum += part;
  }
  return sum;
}

Expr linearize(std::span<const Expr> coordinates, std::span<const Expr> extents) {
  Expr position;
  for (size_t i = 0; i < extents.size(); ++i) position = position * extents[i] + coordinates[i];
  return recombine(position);
}

std::vector<Expr> delinearize(const Expr& position, std::span<const Expr> extents) {
  std::vector<Expr> coordinates(extents.size());
  const size_t outermost =
      std::find_if(extents.begin(), extents.end(), [](const Expr& e) { return e != 1; }) -
      extents.begin();
  Expr stride = 1;
  for (size_t i = extents.size(); i-- > outermost;) {
    const Expr quotient = floor_div(position, stride);
    coordinates[i] = i == outermost ? quotient : mod(quotient, extents[i]);
    stride = stride * extents[i];
  }
  return coordinates;
}

std::vector<Expr> make_axes(std::span<const Expr> extents, int first_id) {
  std::vector<Expr> axes;
  axes.reserve(extents.size());
  for (const Expr& extent : extents) axes.push_back(Expr::axis(first_id++, extent));
  return axes;
}

}  // namespace ferrite
