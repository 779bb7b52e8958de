#include "lower/reduce.h"

namespace ferrite {
namespace {

Shape kept_sizes(Shape sizes, const Dims& dims) {
  for (const int dim : dims) sizes[dim] = 1;
  return sizes;
}

// The number of elements, if they are few enough to unroll, else 0.
int64_t unrolled_count(const Shape& sizes, const Dims& dims, int limit) {
  const Expr count = elements_along(sizes, dims);
  return count.is_constant() && count.constant() <= limit ? count.constant() : 0;
}

Point element_of(Point& row, const Shape& sizes, const Dims& dims, int64_t position) {
  Shape index = row.index();
  for (auto dim = dims.rbegin(); dim != dims.rend(); ++dim) {
    index[*dim] = position % sizes[*dim].constant();
    position /= sizes[*dim].constant();
  }
  return row.moved_to(std::move(index));
}

OpKind combiner_of(Reducer reducer) {
  switch (reducer) {
    case Reducer::Sum: return OpKind::Add;
    case Reducer::Product: return OpKind::Mul;
    case Reducer::Max: return OpKind::Max;
    default: return OpKind::Min;
  }
}

}  // namespace

Scalar add_reduce(Point& p, Reducer reducer, Scalar value, Scalar position) {
  return p.add({.kind = OpKind::Reduce,
                .dtype = value.dtype(),
                .args = {value.id(), position.id(), kNoOp},
                .ref = static_cast<int>(reducer)});
}

Scalar add_scan(Point& p, Reducer reducer, Scalar value, Scalar second) {
  return p.add({.kind = OpKind::Scan,
                .dtype = value.dtype(),
                .args = {value.id(), second.id(), kNoOp},
                .ref = static_cast<int>(reducer)});
}

Tensor reduce(Builder& b, Reducer reducer, DType dtype, const Shape& sizes, const Dims& dims,
              const Formula& element, int unrolled) {
  const Shape kept = kept_sizes(sizes, dims);
  if (dtype == DType::Bool && reducer == Reducer::Sum) reducer = Reducer::Max;
  if (dtype == DType::Bool && reducer == Reducer::Product) reducer = Reducer::Min;
  if (const int64_t count = unrolled_count(sizes, dims, unrolled)) {
    return b.map(computed(dtype), kept, [&](Point& row) {
      // As in eager, a sum starts at +0, so that of negative zeros is positive.
      const bool from_zero = reducer == Reducer::Sum && is_float(dtype);
      Scalar total = row.constant(dtype, 0);
      for (int64_t i = 0; i < count; ++i) {
        Point p = element_of(row, sizes, dims, i);
        const Scalar value = element(p).to(dtype);
        total = i == 0 && !from_zero ? value : apply(combiner_of(reducer), total, value);
      }
      return total;
    });
  }
  Tensor result = b.allocate(computed(dtype), kept);
  b.loop(sizes, dims, [&](Point& p) {
    p.store(result, p.index(), add_reduce(p, reducer, element(p).to(dtype)));
  });
  return result;
}

Tensor reduce_to_position(Builder& b, Reducer reducer, const Shape& sizes, const Dims& dims,
                          const Formula& element, int unrolled) {
  if (const int64_t count = unrolled_count(sizes, dims, unrolled)) {
    return b.map(DType::I64, kept_sizes(sizes, dims), [&](Point& row) {
      Point first = element_of(row, sizes, dims, 0);
      Scalar best = element(first);
      Scalar best_position = first.constant(DType::I32, 0);
      for (int64_t i = 1; i < count; ++i) {
        Point p = element_of(row, sizes, dims, i);
        const Scalar value = element(p);
        Scalar wins = reducer == Reducer::ArgMax ? value > best : value < best;
        if (is_float(value.dtype())) wins = wins | (is_nan(value) & ~is_nan(best));
        best = where(wins, value, best);
        best_position = where(wins, static_cast<double>(i), best_position);
      }
      return best_position;
    });
  }
  return reduce_to_label(b, reducer, sizes, dims, element, [&](Point& p) {
    Expr flat;
    for (const int dim : dims) flat = flat * sizes[dim] + p[dim];
    return p.value_of(flat);
  });
}

Tensor reduce_to_label(Builder& b, Reducer reducer, const Shape& sizes, const Dims& dims,
                       const Formula& element, const Formula& label) {
  Tensor result = b.allocate(DType::I64, kept_sizes(sizes, dims));
  b.loop(sizes, dims, [&](Point& p) {
    const Scalar state = add_reduce(p, reducer, element(p), label(p));
    const Op part{
        .kind = OpKind::Part, .dtype = DType::I64, .args = {state.id(), kNoOp, kNoOp}, .ref = 1};
    p.store(result, p.index(), p.add(part));
  });
  return result;
}

// Two plain passes: the schedule makes them one where the row does not stay on chip.
Moments moments_of(Builder& b, const Tensor& x, const Dims& dims, DType dtype) {
  const Tensor sum = reduce(b, Reducer::Sum, dtype, x.sizes, dims, [&](Point& p) { return p(x); });
  const Tensor mean = b.map(sum.dtype, sum.sizes, [&](Point& p) {
    p.be_strict();
    return p(sum) / p.value_of(elements_along(x.sizes, dims), sum.dtype);
  });
  return {mean, reduce(b, Reducer::Sum, dtype, x.sizes, dims, [&](Point& p) {
            const Scalar deviation = p(x).to(mean.dtype) - p(mean);
            return deviation * deviation;
          })};
}

}  // namespace ferrite
