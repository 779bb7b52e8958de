// The algebra of floor division and remainder. Every rule holds for negative dividends too.
#include "support/integer.h"
#include "sym/bounds.h"
#include "sym/expr.h"
#include "sym/polynomial.h"

namespace ferrite {
namespace {

// dividend == divisor * quotient + rest
struct Division {
  Expr quotient, rest;
};

// Takes out the summands that the divisor divides.
Division take_multiples(const Expr& dividend, const Expr& divisor) {
  const Decomposition parts = decompose(dividend);
  Expr quotient;
  for (const auto& [coefficient, variable] : parts.summands) {
    if (const auto part = exact_quotient(coefficient, divisor)) {
      quotient = quotient + *part * variable;
    }
  }
  const Expr& offset = parts.offset;
  if (divisor.terms().size() + (divisor.constant() != 0 ? 1 : 0) > 1) {
    // The last index below a multiple is the one inexact case worth finding.
    auto part = exact_quotient(offset, divisor);
    if (!part) part = exact_quotient(offset + 1, divisor);
    if (part) quotient = quotient + *part;
  } else {
    for (const Term& term : offset.terms()) {
      if (const auto part = exact_quotient(Expr(0, {term}), divisor)) quotient = quotient + *part;
    }
    if (divisor.is_constant()) {
      quotient = quotient + floor_quotient(offset.constant(), divisor.constant());
    }
  }
  return {quotient, dividend - quotient * divisor};
}

// The quotient, if it is the same over the dividend's whole range.
std::optional<Expr> fixed_quotient(const Expr& dividend, const Expr& divisor) {
  if (dividend == 0) return Expr(0);
  if (dividend == -1) return Expr(-1);
  const std::optional<Range> range = range_of(dividend);
  if (!range) return std::nullopt;
  if (is_nonnegative(range->low) && is_at_most(range->high + 1, divisor)) return Expr(0);
  if (is_at_most(range->high, -1) && is_nonnegative(range->low + divisor)) return Expr(-1);
  if (dividend.is_size()) return std::nullopt;
  const Expr low = floor_div(range->low, divisor);
  if (low == floor_div(range->high, divisor)) return low;
  return std::nullopt;
}

// As take_multiples, but finishes the job where the rest's quotient is fixed, and leaves a
// non-negative dividend whole rather than make it negative, which costs more to divide.
Division reduce(const Expr& dividend, const Expr& divisor, bool& finished) {
  const Division parts = take_multiples(dividend, divisor);
  const std::optional<Expr> fixed = fixed_quotient(parts.rest, divisor);
  finished = fixed.has_value();
  if (fixed) return {parts.quotient + *fixed, parts.rest - *fixed * divisor};
  if (!is_nonnegative(parts.rest) && is_nonnegative(dividend)) return {0, dividend};
  return parts;
}

// dividend == factor * high + low, with 0 <= low < factor and divisor == factor * cofactor.
struct Factoring {
  Expr factor, cofactor, high, low;
};

std::optional<Factoring> find_factor(const Expr& dividend, const Expr& divisor) {
  const Decomposition parts = decompose(dividend);
  std::vector<Expr> factors;
  for (const Summand& summand : parts.summands) {
    factors.push_back(common_factor(summand.coefficient, divisor));
    factors.push_back(common_factor(factors.back(), factors.front()));
  }
  if (dividend.is_size()) {
    factors.push_back(common_factor(dividend - dividend.constant(), divisor));
  }
  for (const Expr& factor : factors) {
    if (factor == 1 || factor == divisor || !is_nonnegative(factor)) continue;
    bool finished = false;
    const Division split = reduce(dividend, factor, finished);
    const std::optional<Expr> cofactor = exact_quotient(divisor, factor);
    if (finished && cofactor) return Factoring{factor, *cofactor, split.quotient, split.rest};
  }
  return std::nullopt;
}

const AtomNode* atom_of_kind(const Expr& expr, AtomKind kind) {
  const AtomNode* atom = expr.as_atom();
  return atom != nullptr && atom->kind == kind ? atom : nullptr;
}

// One step of `recombine`, starting from the summand c * (x % d).
std::optional<Expr> recombine_at(const Expr& expr, const Decomposition& parts, const Summand& low) {
  const AtomNode* remainder = atom_of_kind(low.variable, AtomKind::Mod);
  if (remainder == nullptr) return std::nullopt;
  const Expr& x = remainder->a;
  const Expr& d = remainder->b;
  const Expr quotient = floor_div(x, d);
  const auto simpler = [&](const Expr& other) {
    return other.mentions().divisions < expr.mentions().divisions;
  };
  // x % d == x - d * (x / d)
  const Expr whole = expr + low.coefficient * (x - d * quotient - low.variable);
  if (simpler(whole)) return whole;
  // x % d + d * (x / d % m) == x % (d * m)
  for (const Summand& high : parts.summands) {
    const AtomNode* next = atom_of_kind(high.variable, AtomKind::Mod);
    if (next == nullptr || high.coefficient != low.coefficient * d) continue;
    if (mod(quotient, next->b) != high.variable) continue;
    const Expr joined =
        expr + low.coefficient * (mod(x, d * next->b) - d * high.variable - low.variable);
    if (simpler(joined)) return joined;
  }
  return std::nullopt;
}

}  // namespace

Expr floor_div(const Expr& dividend, const Expr& divisor) {
  if (divisor == 1) return dividend;
  if (divisor == 0) return 0;
  if (dividend.is_constant() && divisor.is_constant()) {
    return floor_quotient(dividend.constant(), divisor.constant());
  }
  bool finished = false;
  const auto [quotient, rest] = reduce(recombine(dividend), divisor, finished);
  if (finished) return quotient;
  // (f * h + l) / (f * c) == h / c
  if (const auto f = find_factor(rest, divisor)) return quotient + floor_div(f->high, f->cofactor);
  // (x / e + k) / d == (x + k * e) / (e * d)
  if (const AtomNode* inner = atom_of_kind(rest - rest.constant(), AtomKind::FloorDiv)) {
    return quotient + floor_div(inner->a + inner->b * rest.constant(), inner->b * divisor);
  }
  // x % (d * m) / d == x / d % m
  if (const AtomNode* inner = atom_of_kind(rest, AtomKind::Mod)) {
    if (const auto m = exact_quotient(inner->b, divisor)) {
      return quotient + mod(floor_div(inner->a, divisor), *m);
    }
  }
  return quotient + raw_atom(AtomKind::FloorDiv, 0, rest, divisor);
}

Expr mod(const Expr& dividend, const Expr& divisor) {
  if (divisor == 1 || divisor == 0) return 0;
  if (dividend.is_constant() && divisor.is_constant()) {
    return floor_remainder(dividend.constant(), divisor.constant());
  }
  bool finished = false;
  const Expr rest = reduce(recombine(dividend), divisor, finished).rest;
  if (finished) return rest;
  // (f * h + l) % (f * c) == f * (h % c) + l
  if (const auto f = find_factor(rest, divisor)) {
    return f->factor * mod(f->high, f->cofactor) + f->low;
  }
  // (c * (x % m) + y) % d == (c * x + y) % d where d divides c * m
  for (const auto& [coefficient, variable] : decompose(rest).summands) {
    const AtomNode* inner = atom_of_kind(variable, AtomKind::Mod);
    if (inner != nullptr && exact_quotient(coefficient * inner->b, divisor)) {
      return mod(rest + coefficient * (inner->a - variable), divisor);
    }
  }
  return raw_atom(AtomKind::Mod, 0, rest, divisor);
}

Expr ceil_div(const Expr& dividend, const Expr& divisor) {
  return floor_div(dividend + divisor - 1, divisor);
}

Expr min(const Expr& a, const Expr& b) {
  if (is_at_most(a, b)) return a;
  if (is_at_most(b, a)) return b;
  return compare(a, b) < 0 ? raw_atom(AtomKind::Min, 0, a, b) : raw_atom(AtomKind::Min, 0, b, a);
}

Expr max(const Expr& a, const Expr& b) {
  if (is_at_most(b, a)) return a;
  if (is_at_most(a, b)) return b;
  return compare(a, b) < 0 ? raw_atom(AtomKind::Max, 0, a, b) : raw_atom(AtomKind::Max, 0, b, a);
}

Expr recombine(const Expr& expr) {
  if (expr.mentions().divisions < 2) return expr;
  const Decomposition parts = decompose(expr);
  for (const Summand& summand : parts.summands) {
    if (const auto joined = recombine_at(expr, parts, summand)) return recombine(*joined);
  }
  return expr;
}

}  // namespace ferrite
