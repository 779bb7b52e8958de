// Matmuls with so few terms, or so few results, that a library's tiles would be nearly empty:
// points and their rotations, or a batch of 4 x 4 transforms.
#include "ir/layout.h"
#include "ir/matmul.h"
#include "lower/reduce.h"
#include "lower/registry.h"

namespace ferrite {
namespace {

constexpr int kTinySide = 4, kSmallSide = 8;
constexpr double kFewestProducts = 1 << 16;  // below which either way takes a launch

void small_matmul(Builder& b) {
  if (!Matmul::of(b.node(), b.graph())) throw Unsupported("it is no plain matmul");
  Tensor left = b.tensor("self"), right = b.tensor("mat2");
  const int rank = left.rank();
  const Expr rows = left.sizes[rank - 2], terms = left.sizes[rank - 1];
  const Expr columns = right.sizes[rank - 1];
  const auto fits = [](const Expr& size, int most) {
    return size.is_constant() && size.constant() <= most;
  };
  const bool has_few_terms =
      fits(terms, fits(rows, kSmallSide) || fits(columns, kSmallSide) ? kSmallSide : kTinySide);
  // One long sum in a half type is better left to the kernel for few rows, on tensor cores.
  const bool has_few_results =
      fits(rows, kTinySide) && fits(columns, kTinySide) && (rank == 3 || !is_half(left.dtype));
  Shape sizes = b.result_type().sizes;
  sizes.push_back(terms);
  if (!is_float(left.dtype) || (!has_few_terms && !has_few_results) ||
      nominal(product(sizes)) < kFewestProducts) {
    throw Unsupported("the library is faster at its size");
  }
  if (!fits(rows, kSmallSide) && !fits(columns, kSmallSide) && right.strides.back() != 1) {
    const Tensor along_rows = b.allocate(right.dtype, right.sizes);
    b.loop(right.sizes, {}, [&](Point& p) { p.store(along_rows, p.index(), p(right)); });
    right = along_rows;
  }
  const auto term = [&](Point& p) {
    const Expr batch = rank == 3 ? p[0] : 0;
    return p.at(left, {batch, p[rank - 2], p[rank]}) * p.at(right, {batch, p[rank], p[rank - 1]});
  };
  const Tensor sums =
      squeezed(reduce(b, Reducer::Sum, left.dtype, sizes, {rank}, term, kSmallSide), {rank});
  b.define([&](Point& p) { return p(sums); });
}

}  // namespace

void add_small_matmuls(Registry& r) {
  r.add_seldom("mm", small_matmul);
  r.add_seldom("bmm", small_matmul);
}

}  // namespace ferrite
