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

bool fits(const Expr& size, int most) { return size.is_constant() && size.constant() <= most; }

// Both factors as batches of matrices.
struct Factors {
  Factors(const Builder& b, const Matmul& matmul)
      : left(b.tensor({Argument::Reference{matmul.a}})),
        right(b.tensor({Argument::Reference{matmul.b}})) {
    if (right.rank() == 1) right = unsqueezed(right, {1});
    if (left.rank() == 2) left = unsqueezed(left, {0}), right = unsqueezed(right, {0});
    sizes = {left.sizes[0], left.sizes[1], right.sizes[2], left.sizes[2]};
  }

  const Expr& rows() const { return sizes[1]; }
  const Expr& columns() const { return sizes[2]; }
  const Expr& terms() const { return sizes[3]; }

  Scalar term(Point& p) const {
    return p.at(left, {p[0], p[1], p[3]}) * p.at(right, {p[0], p[3], p[2]});
  }

  Tensor left, right;
  Shape sizes;  // batches, rows, columns and terms
};

Tensor sum_each_result(Builder& b, Factors factors) {
  Tensor& right = factors.right;
  if (!fits(factors.rows(), kSmallSide) && !fits(factors.columns(), kSmallSide) &&
      right.strides.back() != 1) {
    const Tensor along_rows = b.allocate(right.dtype, right.sizes);
    b.loop(right.sizes, {}, [&](Point& p) { p.store(along_rows, p.index(), p(right)); });
    right = along_rows;
  }
  const auto term = [&](Point& p) { return factors.term(p); };
  return reduce(b, Reducer::Sum, right.dtype, factors.sizes, {3}, term, kSmallSide);
}

// One sweep over the large factor sums for all the few results along `dim`.
Tensor sum_side_by_side(Builder& b, const Factors& factors, int dim) {
  Shape sizes = factors.sizes;
  sizes.back() = 1;
  Tensor sums = b.allocate(computed(factors.left.dtype), sizes);
  sizes = factors.sizes;
  sizes[dim] = 1;
  b.loop(sizes, {3}, [&](Point& p) {
    for (int64_t i = 0; i < factors.sizes[dim].constant(); ++i) {
      Point own = p.moved_to(p.with(dim, i));
      p.store(sums, own.index(), add_reduce(p, Reducer::Sum, factors.term(own)));
    }
  });
  return sums;
}

// The dimension of the result that is so thin that reading the other factor is all the cost, or -1.
// A few rows times a weight or a cache are left to decoding's kernels, and halves to tensor cores.
int thin_side(const Builder& b, const Factors& factors) {
  constexpr double kLongSum = 16;  // times the columns, as in a weight's gradient
  const int most = is_half(factors.left.dtype) ? 1 : kTinySide;
  if (!b.lowers_as_for_cuda()) return -1;
  if (fits(factors.columns(), most)) return 2;
  const bool sums_rows = b.result_type().rank() == 2 && factors.right.strides.back() == 1 &&
                         nominal(factors.terms()) >= kLongSum * nominal(factors.columns());
  return fits(factors.rows(), most) && sums_rows ? 1 : -1;
}

void small_matmul(Builder& b) {
  const std::optional<Matmul> matmul = Matmul::of(b.node(), b.graph());
  if (!matmul || matmul->has_factors) throw Unsupported("it is no plain matmul");
  const Factors factors(b, *matmul);
  const DType dtype = factors.left.dtype;
  const int rank = b.result_type().rank();
  const bool is_narrow = fits(factors.rows(), kSmallSide) || fits(factors.columns(), kSmallSide);
  const bool has_few_terms = fits(factors.terms(), is_narrow ? kSmallSide : kTinySide);
  // One long sum in a half type is better left to the kernel for few rows, on tensor cores.
  const bool has_few_results = fits(factors.rows(), kTinySide) &&
                               fits(factors.columns(), kTinySide) && (rank == 3 || !is_half(dtype));
  const int thin = has_few_terms || has_few_results ? -1 : thin_side(b, factors);
  if (!is_float(dtype) || (!has_few_terms && !has_few_results && thin < 0) ||
      nominal(product(factors.sizes)) < kFewestProducts) {
    throw Unsupported("the library is faster at its size");
  }
  b.require_shape("mat2", {factors.right.sizes[0], factors.right.sizes[1]},
                  {factors.sizes[0], factors.terms()});
  const Tensor all = thin < 0 ? sum_each_result(b, factors) : sum_side_by_side(b, factors, thin);
  const Tensor sums = squeezed(all, rank == 3 ? Dims{3} : rank == 2 ? Dims{0, 3} : Dims{0, 2, 3});
  b.define([&](Point& p) {
    return matmul->bias == kNoValue ? p(sums)
                                    : p(sums) + p(b.tensor({Argument::Reference{matmul->bias}}));
  });
}

}  // namespace

void add_small_matmuls(Registry& r) {
  for (const char* name : {"mm", "bmm", "addmm", "mv"}) r.add_seldom(name, small_matmul);
}

}  // namespace ferrite
