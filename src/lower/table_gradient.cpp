// Three ways to sum rows by id.
#include "lower/table_gradient.h"

#include "ir/layout.h"
#include "lower/reduce.h"

namespace ferrite {
namespace {

// A table this small is summed by testing every token against each of its rows.
constexpr int kFewRows = 4;
// Tokens that an id can have before the rest need atomics.
constexpr int kSlots = 4;
// Past this many tokens an id, most would miss the slots.
constexpr double kMostTokensPerRow = 2;

class TableGradient {
 public:
  TableGradient(Builder& b, const TokenGradient& gradient)
      : b_(b),
        gradient_(gradient),
        ids_(b.tensor("indices")),
        tokens_(ids_.elements()),
        rows_(b.result_type().sizes[0]),
        width_(b.result_type().sizes[1]),
        dtype_(computed(b_.result_type().dtype)) {}

  void lower() {
    const bool few_rows = rows_.is_constant() && rows_.constant() <= kFewRows;
    if (!few_rows && b_.options().deterministic && !b_.device().is_host()) {
      throw Unsupported("the order of its sums would not be deterministic");
    }
    // Atomics need an fp32 table, which for a half type triples the traffic.
    const bool sparse =
        is_half(b_.result_type().dtype) && nominal(tokens_) <= kMostTokensPerRow * nominal(rows_);
    Tensor sums;
    if (few_rows) {
      sums = by_testing();
    } else if (!sparse || b_.attempt([&] { sums = by_slots(); }).has_value()) {
      sums = by_atomics();
    }
    if (b_.flag("scale_grad_by_freq")) {
      const Tensor counts = zeros(DType::I32, {rows_});
      count_ids(counts, [](Point&, const Token&, Scalar) {});
      b_.define([&](Point& p) {
        const Scalar count = p.at(counts, {p[0]});
        return p(sums) / maximum(count, count.like(1)).to(dtype_);
      });
    } else if (sums.dtype == b_.result_type().dtype && same_layout(sums, b_.result_type())) {
      b_.set_result(0, sums);
    } else {
      b_.define([&](Point& p) { return p(sums); });
    }
  }

 private:
  struct Token {
    Expr id;
    Scalar counts;  // false for padding
  };

  Token token(Point& p, const Expr& position) const {
    const Scalar id = p.at(ids_, delinearize(position, ids_.sizes)).to(DType::I64);
    const Expr padding = b_.size("padding_idx");
    const Scalar counts =
        padding == -1 ? p.constant(DType::Bool, 1) : differ(id, p.value_of(padding));
    return {p.checked(id, rows_), counts};
  }

  Tensor zeros(DType dtype, const Shape& sizes) const {
    return b_.initial({dtype, b_.device(), sizes, contiguous_strides(sizes)},
                      [&](Point& p) { return p.constant(dtype, 0); });
  }

  // Counts each id's tokens, and tells `arrived` how many came before each.
  void count_ids(const Tensor& counts,
                 const std::function<void(Point&, const Token&, Scalar)>& arrived) const {
    b_.scatter({tokens_}, [&](Point& p) {
      const Token here = token(p, p[0]);
      arrived(p, here, p.accumulate(counts, {here.id}, p.constant(DType::I32, 1), here.counts));
    });
  }

  Tensor by_testing() const {
    const auto element = [&](Point& p) {
      const Token here = token(p, p[2]);
      const Scalar matches = here.counts & equal(p.value_of(here.id), p.value_of(p[0]));
      return where(matches, gradient_(p, p[2], p[1], matches), 0);
    };
    return squeezed(reduce(b_, Reducer::Sum, dtype_, {rows_, width_, tokens_}, {2}, element), {2});
  }

  Tensor by_atomics() const {
    Tensor sums = zeros(dtype_, {rows_, width_});
    b_.scatter({tokens_, width_}, [&](Point& p) {
      const Token here = token(p, p[0]);
      p.accumulate(sums, {here.id, p[1]}, gradient_(p, p[0], p[1], here.counts), here.counts);
    });
    return sums;
  }

  // Each id lists its first few tokens, which the result gathers. The rest are added atomically
  // into a spill row that the id claims when its slots run out.
  Tensor by_slots() const {
    const Expr spill_rows = floor_div(tokens_, kSlots + 1) + 1;
    const Tensor slots = b_.allocate(DType::I32, {rows_, kSlots + 1});  // the last: its spill row
    const Tensor spills = b_.allocate(DType::Bool, {tokens_});
    const Tensor counts = zeros(DType::I32, {rows_ + 1});
    const Tensor claimed = narrowed(counts, 0, rows_, 1);  // beside them, to be cleared at once
    count_ids(counts, [&](Point& p, const Token& here, Scalar earlier) {
      const Scalar claims = here.counts & equal(earlier, kSlots);
      const Scalar spill_row = p.accumulate(claimed, {0}, earlier.like(1), claims);
      const Scalar listed = here.counts & (earlier <= kSlots);
      p.store(slots, {here.id, p.checked(earlier, kSlots + 1, listed)},
              where(claims, spill_row, p.value_of(p[0], DType::I32)), listed);
      p.store(spills, {p[0]}, here.counts & (earlier >= kSlots));
    });
    const auto slot = [&](Point& p, const Expr& id, int number, const Expr& bound, Scalar filled) {
      return p.checked(p.at(slots, {id, number}, filled), bound, filled);
    };
    const Tensor spilled = b_.allocate(dtype_, {spill_rows, width_});
    b_.scatter(spilled.sizes, [&](Point& p) {
      const Scalar used = p.value_of(p[0], DType::I32) < p(claimed);
      p.store(spilled, p.index(), p.constant(dtype_, 0), used);
    });
    b_.scatter({tokens_, width_}, [&](Point& p) {
      const Scalar late = p.at(spills, {p[0]});
      const Expr row = slot(p, token(p, p[0]).id, kSlots, spill_rows, late);
      p.accumulate(spilled, {row, p[1]}, gradient_(p, p[0], p[1], late), late);
    });
    return b_.map(dtype_, {rows_, width_}, [&](Point& p) {
      const Scalar count = p.at(counts, {p[0]});
      const Scalar full = count > kSlots;
      Scalar sum =
          where(full, p.at(spilled, {slot(p, p[0], kSlots, spill_rows, full), p[1]}, full), 0);
      for (int number = 0; number < kSlots; ++number) {
        const Scalar filled = count > number;
        const Expr position = slot(p, p[0], number, tokens_, filled);
        sum = sum + where(filled, gradient_(p, position, p[1], filled), 0);
      }
      return sum;
    });
  }

  Builder& b_;
  const TokenGradient& gradient_;
  Tensor ids_;
  Expr tokens_, rows_, width_;
  DType dtype_;
};

}  // namespace

void define_table_gradient(Builder& b, const TokenGradient& gradient) {
  TableGradient(b, gradient).lower();
}

}  // namespace ferrite
