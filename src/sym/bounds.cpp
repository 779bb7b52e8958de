#include "sym/bounds.h"

#include <algorithm>

#include "support/integer.h"
#include "sym/polynomial.h"

namespace ferrite {
namespace {

// Shifting by more than this could overflow a product, and proves nothing useful.
constexpr int64_t kLargestShift = 1 << 12;

// Writes each atom as least + t with t >= 0. If no coefficient is then negative, the constant
// term is a lower bound.
int64_t least_value(const Expr& size) {
  Expr shifted = size.constant();
  for (const Term& term : size.terms()) {
    Expr expanded = term.coefficient;
    for (const Atom& atom : term.factors) {
      if (atom->least < -kLargestShift) return kNoLowerBound;
      expanded = expanded * (Expr(atom) + std::min(atom->least, kLargestShift));
    }
    shifted = shifted + expanded;
  }
  const auto terms = shifted.terms();
  const bool grows =
      std::all_of(terms.begin(), terms.end(), [](const Term& t) { return t.coefficient > 0; });
  return grows ? shifted.constant() : kNoLowerBound;
}

std::optional<Range> range_of_product(const Expr& variable) {
  const auto& factors = variable.terms()[0].factors;
  if (factors.size() == 1) return factors[0]->range;
  Range range{1, 1};
  for (const Atom& atom : factors) {
    if (!atom->range || !is_nonnegative(atom->range->low)) return std::nullopt;
    range = {range.low * atom->range->low, range.high * atom->range->high};
  }
  return range;
}

Expr absolute(const Expr& size) { return max(size, -size); }

}  // namespace

std::optional<Range> range_of(const Expr& expr) {
  if (expr.is_size()) return Range{expr, expr};
  const Decomposition parts = decompose(expr);
  Range total{parts.offset, parts.offset};
  for (const auto& [coefficient, variable] : parts.summands) {
    std::optional<Range> range = range_of_product(variable);
    if (!range) return std::nullopt;
    if (!is_nonnegative(coefficient)) {
      if (!is_nonnegative(-coefficient)) return std::nullopt;
      std::swap(range->low, range->high);
    }
    total = {total.low + coefficient * range->low, total.high + coefficient * range->high};
  }
  return total;
}

bool is_nonnegative(const Expr& expr) {
  if (expr.is_constant()) return expr.constant() >= 0;
  if (expr.is_size()) return least_value(expr) >= 0;
  const std::optional<Range> range = range_of(expr);
  return range && is_nonnegative(range->low);
}

Expr magnitude_of(const Expr& expr) {
  const Decomposition parts = decompose(expr);
  Expr total = absolute(parts.offset);
  Expr operands;
  for (const auto& [coefficient, variable] : parts.summands) {
    Expr size = absolute(coefficient);
    for (const Atom& atom : variable.terms()[0].factors) {
      const Expr inside = max(magnitude_of(atom->a), magnitude_of(atom->b));
      if (!atom->is_leaf()) operands = max(operands, inside);
      size = size *
             (atom->range ? max(absolute(atom->range->low), absolute(atom->range->high)) : inside);
    }
    total = total + size;
  }
  return max(total, operands);
}

std::optional<Range> range_of(const AtomNode& atom) {
  if (atom.is_leaf() || atom.kind == AtomKind::Mod) return Range{0, atom.b - 1};
  const std::optional<Range> a = range_of(atom.a);
  const std::optional<Range> b = range_of(atom.b);
  if (!a || !b) return std::nullopt;
  switch (atom.kind) {
    case AtomKind::Min: return Range{min(a->low, b->low), min(a->high, b->high)};
    case AtomKind::Max: return Range{max(a->low, b->low), max(a->high, b->high)};
    default: return Range{floor_div(a->low, atom.b), floor_div(a->high, atom.b)};
  }
}

int64_t least_of(const AtomNode& atom) {
  if (atom.kind == AtomKind::Symbol) return atom.a.constant();
  if (atom.kind == AtomKind::Mod) return 0;
  const int64_t a = least_value(atom.a);
  if (atom.kind == AtomKind::Min) return std::min(a, least_value(atom.b));
  if (atom.kind == AtomKind::Max) return std::max(a, least_value(atom.b));
  if (a == kNoLowerBound) return a;
  return atom.b.is_constant() ? floor_quotient(a, atom.b.constant()) : std::min<int64_t>(a, 0);
}

}  // namespace ferrite
