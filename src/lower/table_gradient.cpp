// Chooses among three ways to sum rows by id.
#include "lower/table_gradient.h"

#include "ir/layout.h"
#include "lower/atomic_sums.h"
#include "lower/reduce.h"
#include "lower/sums_by_id.h"

namespace ferrite {
namespace {

// A table this small is summed by testing every token against each of its rows.
constexpr int kFewRows = 4;
// With no more tokens than this for each row, the cost is the table's, however few they are.
constexpr double kSparseTokensPerRow = 2;

Tensor sum_by_testing(Builder& b, const SumsById& sums) {
  const auto element = [&](Point& p) {
    const auto [id, counts] = sums.token(p, p[2]);
    const Scalar matches = counts & equal(p.value_of(id), p.value_of(p[0]));
    return where(matches, sums.term(p, {p[2], p[1]}, matches), 0);
  };
  const Shape sizes{sums.sizes[0], sums.sizes[1], sums.tokens};
  return squeezed(reduce(b, Reducer::Sum, sums.dtype, sizes, {2}, element), {2});
}

Tensor sum_by_atomics(Builder& b, const SumsById& sums) {
  const auto addition = [&](Point& p) {
    const auto [id, counts] = sums.token(p, p[0]);
    return Addition{{id, p[1]}, sums.term(p, p.index(), counts), counts};
  };
  return AtomicSums{computed(sums.dtype), sums.sizes, {sums.tokens, sums.sizes[1]}, addition}.sum(
      b);
}

Tensor summed_rows(Builder& b, const SumsById& sums) {
  const Expr& rows = sums.sizes[0];
  if (rows.is_constant() && rows.constant() <= kFewRows) return sum_by_testing(b, sums);
  if (b.options().deterministic && !b.device().is_host())
    throw Unsupported("the order of its sums would not be deterministic");
  const bool is_sparse =
      is_half(sums.dtype) && nominal(sums.tokens) <= kSparseTokensPerRow * nominal(rows);
  Tensor total;
  if ((is_sparse || sums.is_worth_gathering(b)) && !b.attempt([&] { total = sums.gather(b); }))
    return total;
  return sum_by_atomics(b, sums);
}

}  // namespace

void define_table_gradient(Builder& b, const TokenGradient& gradient) {
  const TensorType& type = b.result_type();
  const Tensor ids = b.tensor("indices");
  const Expr padding = b.size("padding_idx");
  const auto token = [&](Point& p, const Expr& position) {
    const Scalar id = p.at(ids, delinearize(position, ids.sizes)).to(DType::I64);
    const Scalar counts =
        padding == -1 ? p.constant(DType::Bool, 1) : differ(id, p.value_of(padding));
    return SumsById::Token{p.checked(id, type.sizes[0]), counts};
  };
  const auto term = [&](Point& p, const Shape& index, Scalar mask) {
    return gradient(p, index[0], index[1], mask);
  };
  const Tensor sums = summed_rows(b, {type.sizes, 0, ids.elements(), type.dtype, token, term});
  if (b.flag("scale_grad_by_freq")) {
    const Tensor frequencies = zeros_for_sums(b, DType::I32, {type.sizes[0]});
    b.scatter({ids.elements()}, [&](Point& p) {
      const auto [id, counts] = token(p, p[0]);
      p.accumulate(frequencies, {id}, p.constant(DType::I32, 1), counts);
    });
    b.define([&](Point& p) {
      const Scalar count = p.at(frequencies, {p[0]});
      return p(sums) / maximum(count, count.like(1)).to(sums.dtype);
    });
  } else if (sums.dtype == type.dtype && same_layout(sums, type)) {
    b.set_result(0, sums);
  } else {
    b.define([&](Point& p) { return p(sums); });
  }
}

}  // namespace ferrite
