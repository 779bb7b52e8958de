#include "sym/polynomial.h"

#include <algorithm>
#include <numeric>

namespace ferrite {
namespace {

bool atom_less(const Atom& a, const Atom& b) { return compare(a, b) < 0; }

Expr from_term(Term term) {
  return term.factors.empty() ? Expr(term.coefficient) : Expr(0, {std::move(term)});
}

Term leading_term(const Expr& expr) {
  return expr.is_constant() ? Term{expr.constant(), {}} : expr.terms().back();
}

// The greatest single term that divides every term of both.
Term common_term(Term common, const Expr& expr) {
  if (expr.constant() != 0) common = {std::gcd(common.coefficient, expr.constant()), {}};
  for (const Term& term : expr.terms()) {
    Term next{std::gcd(common.coefficient, term.coefficient), {}};
    std::set_intersection(common.factors.begin(), common.factors.end(), term.factors.begin(),
                          term.factors.end(), std::back_inserter(next.factors), atom_less);
    common = std::move(next);
  }
  return common;
}

}  // namespace

Decomposition decompose(const Expr& expr) {
  Decomposition parts{{}, expr.constant()};
  for (const Term& term : expr.terms()) {
    Term size{term.coefficient, {}};
    Term varying;
    for (const Atom& atom : term.factors) {
      (atom->is_size() ? size : varying).factors.push_back(atom);
    }
    const Expr coefficient = from_term(std::move(size));
    if (varying.factors.empty()) {
      parts.offset = parts.offset + coefficient;
      continue;
    }
    const Expr variable = from_term(std::move(varying));
    const auto known = std::find_if(parts.summands.begin(), parts.summands.end(),
                                    [&](const Summand& s) { return s.variable == variable; });
    if (known == parts.summands.end()) {
      parts.summands.push_back({coefficient, variable});
    } else {
      known->coefficient = known->coefficient + coefficient;
    }
  }
  return parts;
}

std::optional<Expr> exact_quotient(const Expr& dividend, const Expr& divisor) {
  if (divisor == 0) return std::nullopt;
  const Term lead = leading_term(divisor);
  Expr quotient;
  Expr rest = dividend;
  while (rest != 0) {
    const Term top = leading_term(rest);
    if (top.coefficient % lead.coefficient != 0 ||
        !std::includes(top.factors.begin(), top.factors.end(), lead.factors.begin(),
                       lead.factors.end(), atom_less)) {
      return std::nullopt;
    }
    Term step{top.coefficient / lead.coefficient, {}};
    std::set_difference(top.factors.begin(), top.factors.end(), lead.factors.begin(),
                        lead.factors.end(), std::back_inserter(step.factors), atom_less);
    const Expr part = from_term(std::move(step));
    quotient = quotient + part;
    rest = rest - part * divisor;
  }
  return quotient;
}

Expr common_factor(const Expr& a, const Expr& b) {
  if (a.is_constant() && b.is_constant()) return std::gcd(a.constant(), b.constant());
  if (leading_term(a).coefficient > 0 && exact_quotient(b, a)) return a;
  return from_term(common_term(common_term(leading_term(a), a), b));
}

std::optional<Expr> stride_of(const Expr& expr, int axis) {
  if (!expr.uses_axis(axis)) return Expr(0);
  Expr stride;
  for (const Summand& summand : decompose(expr).summands) {
    if (!summand.variable.uses_axis(axis)) continue;
    const AtomNode* atom = summand.variable.as_atom();
    if (atom == nullptr || atom->kind != AtomKind::Axis) return std::nullopt;
    stride = summand.coefficient;
  }
  return stride;
}

}  // namespace ferrite
