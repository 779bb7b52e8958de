#include "sym/interval.h"

#include <algorithm>

#include "support/integer.h"

namespace ferrite {
namespace {

bool is_infinite(int64_t x) { return x == kNoLowerBound || x == kNoUpperBound; }

// `infinity` is the safe direction for the bound being computed.
int64_t add_bounds(int64_t a, int64_t b, int64_t infinity) {
  if (a == infinity || b == infinity) return infinity;
  int64_t sum = 0;
  if (__builtin_add_overflow(a, b, &sum)) return a < 0 ? kNoLowerBound : kNoUpperBound;
  return sum;
}

int64_t multiply_bounds(int64_t a, int64_t b) {
  if (a == 0 || b == 0) return 0;
  int64_t result = 0;
  if (is_infinite(a) || is_infinite(b) || __builtin_mul_overflow(a, b, &result)) {
    return (a < 0) != (b < 0) ? kNoLowerBound : kNoUpperBound;
  }
  return result;
}

int64_t divide_bounds(int64_t a, int64_t b) { return is_infinite(a) ? a : floor_quotient(a, b); }

// For an operation that is monotonic in each operand.
Interval over_corners(Interval a, Interval b, int64_t (*apply)(int64_t, int64_t)) {
  const auto [low, high] = std::minmax(
      {apply(a.low, b.low), apply(a.low, b.high), apply(a.high, b.low), apply(a.high, b.high)});
  return {low, high};
}

Interval below(int64_t bound) {
  return {0, bound == kNoUpperBound ? bound : std::max<int64_t>(bound, 1) - 1};
}

Interval interval_of(const AtomNode& atom, std::span<const int64_t> symbols) {
  if (atom.kind == AtomKind::Symbol) {
    if (symbols.empty()) return {atom.a.constant(), atom.b.constant()};
    return {symbols[atom.id], symbols[atom.id]};
  }
  const Interval a = interval_of(atom.a, symbols);
  const Interval b = interval_of(atom.b, symbols);
  switch (atom.kind) {
    case AtomKind::Min: return {std::min(a.low, b.low), std::min(a.high, b.high)};
    case AtomKind::Max: return {std::max(a.low, b.low), std::max(a.high, b.high)};
    case AtomKind::FloorDiv:
      return over_corners(a, {std::max<int64_t>(b.low, 1), std::max<int64_t>(b.high, 1)},
                          divide_bounds);
    case AtomKind::Mod:
      if (a.low == a.high && b.low == b.high && !is_infinite(a.low)) {
        return {floor_remainder(a.low, b.low), floor_remainder(a.low, b.low)};
      }
      return below(b.high);
    default: return below(b.high);
  }
}

}  // namespace

Interval interval_of(const Expr& expr, std::span<const int64_t> symbols) {
  Interval sum{expr.constant(), expr.constant()};
  for (const Term& term : expr.terms()) {
    Interval part{term.coefficient, term.coefficient};
    for (const Atom& atom : term.factors) {
      part = over_corners(part, interval_of(*atom, symbols), multiply_bounds);
    }
    sum = {add_bounds(sum.low, part.low, kNoLowerBound),
           add_bounds(sum.high, part.high, kNoUpperBound)};
  }
  return sum;
}

}  // namespace ferrite
