// The index algebra against brute force.
#include <gtest/gtest.h>

#include <algorithm>
#include <random>

#include "support/integer.h"
#include "support/text.h"
#include "sym/bounds.h"
#include "sym/interval.h"
#include "sym/polynomial.h"
#include "sym/substitute.h"
#include "testing/interpreter.h"

namespace ferrite {

void PrintTo(const Expr& expr, std::ostream* out) { *out << cat(expr); }

namespace testing {
namespace {

struct Point {
  std::array<int64_t, 3> symbols, axes;
};

int64_t value_at(const Expr& expr, const Point& point) {
  return value_of(expr, [&](const AtomNode& leaf) {
    return (leaf.kind == AtomKind::Symbol ? point.symbols : point.axes).at(leaf.id);
  });
}

// An expression twice over: simplified, and as the plain arithmetic that was asked for.
struct Formula {
  Expr expr;
  std::function<int64_t(const Point&)> exact;
  std::string text;
};

// Symbols 0 and 1 are positive sizes, and symbol 2 is an offset of either sign.
class Generator {
 public:
  explicit Generator(uint64_t seed) : random_(seed) {
    for (Expr& extent : extents_) extent = positive().expr;
  }

  Formula formula(int depth) {
    if (depth == 0) return leaf();
    const Formula a = formula(depth - 1);
    const auto plus = [](auto x, auto y) { return x + y; };
    const auto times = [](auto x, auto y) { return x * y; };
    switch (between(0, 11)) {
      case 0: return combine(a, "-", formula(depth - 1), [](auto x, auto y) { return x - y; });
      case 1: return combine(a, "*", constant(between(-4, 6)), times);
      case 2: return combine(a, "*", between(0, 3) == 0 ? leaf() : positive(), times);
      case 3:
      case 4: return combine(a, "//", positive(), floor_div, floor_quotient);
      case 5:
      case 6: return combine(a, "%", positive(), mod, floor_remainder);
      case 7: return combine(a, "min", formula(depth - 1), min, std::ranges::min);
      case 8: return combine(a, "max", formula(depth - 1), max, std::ranges::max);
      case 9: return nearly_whole(a);
      default: return combine(combine(a, "*", positive(), times), "+", formula(depth - 1), plus);
    }
  }

  // Axes are often at an end of their range, where bounds go wrong.
  Point point() {
    Point point{{between(1, 5), between(2, 7), between(-9, 9)}, {}};
    for (size_t i = 0; i < extents_.size(); ++i) {
      const int64_t last = evaluate(extents_[i], point.symbols) - 1;
      point.axes[i] = between(0, 1) == 0 ? between(0, last) : between(0, 1) * last;
    }
    return point;
  }

 private:
  int64_t between(int64_t low, int64_t high) {
    return low + static_cast<int64_t>(random_() % (high - low + 1));
  }

  static Formula known(const Expr& expr) {
    return {expr, [expr](const Point& point) { return value_at(expr, point); },
            cat("(", expr, ")")};
  }

  static Formula constant(int64_t value) { return known(value); }

  template <typename Symbolic, typename Exact>
  static Formula combine(const Formula& a, const char* name, const Formula& b, Symbolic symbolic,
                         Exact exact) {
    return {symbolic(a.expr, b.expr),
            [=, x = a.exact, y = b.exact](const Point& p) -> int64_t { return exact(x(p), y(p)); },
            cat("(", a.text, " ", name, " ", b.text, ")")};
  }

  template <typename Both>
  static Formula combine(const Formula& a, const char* name, const Formula& b, Both both) {
    return combine(a, name, b, both, both);
  }

  Formula positive() {
    const Expr m = Expr::symbol(0, 1);
    const Expr n = Expr::symbol(1, 2);
    const std::array<Expr, 14> choices{2, 3,     4,     6,     8,     12,    m,
                                       n, 2 * m, m * n, m + 1, n - 1, m + n, floor_div(n, 2)};
    return known(choices.at(between(0, choices.size() - 1)));
  }

  Formula leaf() {
    const int64_t choice = between(0, 8);
    if (choice < 6) return known(Expr::axis(static_cast<int>(choice % 3), extents_[choice % 3]));
    if (choice == 6) return constant(between(-13, 13));
    return choice == 7 ? positive() : known(Expr::symbol(2));
  }

  // x % d + e * (x // d % m), where e is usually d: what `recombine` looks for, and near misses.
  Formula nearly_whole(const Formula& x) {
    const Formula d = positive();
    Formula high = combine(x, "//", d, floor_div, floor_quotient);
    if (between(0, 1) == 0) high = combine(high, "%", positive(), mod, floor_remainder);
    high = combine(high, "*", between(0, 3) == 0 ? positive() : d,
                   [](auto a, auto b) { return a * b; });
    return combine(combine(x, "%", d, mod, floor_remainder), "+", high,
                   [](auto a, auto b) { return a + b; });
  }

  std::mt19937_64 random_;
  std::array<Expr, 3> extents_;
};

// FERRITE_SEEDS asks for a longer run.
int seeds() {
  const char* count = std::getenv("FERRITE_SEEDS");
  return count != nullptr ? std::stoi(count) : 1500;
}

TEST(Sym, AgreesWithBruteForce) {
  for (int seed = 0; seed < seeds(); ++seed) {
    Generator generator(seed);
    const auto [expr, exact, text] = generator.formula(1 + seed % 3);
    SCOPED_TRACE(cat("seed ", seed, ": ", text, " became ", expr));
    const Expr recombined = recombine(expr);
    const std::optional<Range> range = range_of(expr);
    const bool nonnegative = is_nonnegative(expr);
    const Expr magnitude = magnitude_of(expr);
    const Interval anywhere = interval_of(expr);
    for (int trial = 0; trial < 24; ++trial) {
      const Point point = generator.point();
      const int64_t value = exact(point);
      ASSERT_EQ(value_at(expr, point), value);
      ASSERT_EQ(value_at(recombined, point), value);
      ASSERT_TRUE(!range || evaluate(range->low, point.symbols) <= value);
      ASSERT_TRUE(!range || evaluate(range->high, point.symbols) >= value);
      ASSERT_TRUE(!nonnegative || value >= 0);
      ASSERT_GE(evaluate(magnitude, point.symbols), std::abs(value));
      for (const auto [low, high] : {anywhere, interval_of(expr, point.symbols)}) {
        ASSERT_TRUE(low <= value && value <= high);
      }
    }
  }
}

TEST(Sym, SubstitutingSymbolsKeepsTheValue) {
  for (int seed = 0; seed < seeds(); ++seed) {
    Generator generator(seed);
    const Formula formula = generator.formula(1 + seed % 3);
    const Point point = generator.point();
    const Expr fixed = Substitution([&](const AtomNode& leaf) -> std::optional<Expr> {
      if (leaf.kind != AtomKind::Symbol) return std::nullopt;
      return point.symbols.at(leaf.id);
    })(formula.expr);
    ASSERT_FALSE(fixed.mentions().symbols);
    ASSERT_EQ(value_at(fixed, point), formula.exact(point)) << formula.text;
  }
}

TEST(Sym, AnyChainOfFactorsRecombines) {
  const std::array<Expr, 6> factors{2, 3, 8, 260, Expr::symbol(0, 2), Expr::symbol(1, 2)};
  std::mt19937_64 random(1);
  for (int trial = 0; trial < 200; ++trial) {
    std::vector<Expr> extents(2 + trial % 4);
    for (Expr& extent : extents) extent = factors.at(random() % factors.size());
    const Expr flat = Expr::axis(0, product(extents));
    EXPECT_EQ(linearize(delinearize(flat, extents), extents), flat) << join(extents);
    const std::vector<Expr> axes = make_axes(extents);
    EXPECT_EQ(delinearize(linearize(axes, extents), extents), axes) << join(extents);
  }
}

TEST(Sym, StridesAreFoundOnlyWhereTheyAreExact) {
  const Expr n = Expr::symbol(0, 1);
  const Expr i = Expr::axis(0, 100);
  const Expr j = Expr::axis(1, n);
  EXPECT_EQ(stride_of(i * n + 2 * i + j, 0), n + 2);
  EXPECT_EQ(stride_of(j, 0), Expr(0));
  EXPECT_EQ(stride_of(i + floor_div(i, 3), 0), std::nullopt);
  EXPECT_EQ(stride_of(i * j, 0), std::nullopt);
}

}  // namespace
}  // namespace testing
}  // namespace ferrite
