// Reductions, scans and softmax.
#include <algorithm>

#include "lower/reduce.h"
#include "lower/registry.h"

namespace ferrite {
namespace {

// No dimensions means all of them.
Dims reduced_dims(const Builder& b, const Tensor& x) {
  const std::vector<int64_t> given = b.integers("dim");
  if (given.empty() || x.rank() == 0) return dims_between(0, x.rank());
  Dims dims;
  for (const int64_t dim : given) dims.push_back(wrapped_dim(dim, x.rank()));
  std::sort(dims.begin(), dims.end());
  return dims;
}

// A reduction of `self`, and the shape that its results take.
struct Reduction {
  explicit Reduction(Builder& builder)
      : b(builder), x(b.tensor("self")), dims(reduced_dims(b, x)), dtype(b.result_type().dtype) {}

  Tensor shaped(const Tensor& kept) const {
    return b.flag("keepdim") ? kept : squeezed(kept, dims);
  }

  // Eager converts each element to the result's type first.
  Tensor over_elements(Reducer reducer) const {
    const auto element = [&](Point& p) { return x.dtype == dtype ? p(x) : p(x).rounded_to(dtype); };
    return shaped(reduce(b, reducer, dtype, x.sizes, dims, element, most_unrolled()));
  }

  // A short reduction of a broadcast, such as a distance, has about as many results as operands, or
  // more. As a map it shares their loads and can join a reduction that follows.
  int most_unrolled() const {
    constexpr int kUnrolledOverBroadcast = 16;
    const double results = nominal(elements_along(x.sizes, other_dims(dims, x.rank())));
    return b.source_elements(x.buffer) <= 2 * results ? kUnrolledOverBroadcast : kUnrolledElements;
  }

  void define(int result, const Tensor& value) const {
    b.define(result, [&](Point& p) { return p(value); });
  }

  Scalar count(Point& p) const { return p.value_of(elements_along(x.sizes, dims), dtype); }

  Builder& b;
  Tensor x;
  Dims dims;
  DType dtype;
};

Lowering plain(Reducer reducer) {
  return [reducer](Builder& b) {
    const Reduction reduction(b);
    reduction.define(0, reduction.over_elements(reducer));
  };
}

void mean(Builder& b) {
  const Reduction reduction(b);
  const Tensor sum = reduction.over_elements(Reducer::Sum);
  b.define([&](Point& p) {
    p.be_strict();
    return p(sum) / reduction.count(p);
  });
}

Lowering truth(Reducer reducer) {
  return [reducer](Builder& b) {
    Reduction reduction(b);
    if (b.has("dim") && b.integers("dim").empty()) reduction.dims.clear();
    reduction.dtype = DType::Bool;
    reduction.define(0, reduction.over_elements(reducer));
  };
}

Tensor position_of_extreme(const Reduction& reduction, Reducer reducer) {
  const Tensor& x = reduction.x;
  return reduction.shaped(reduce_to_position(
      reduction.b, reducer, x.sizes, reduction.dims, [&](Point& p) { return p(x); },
      reduction.most_unrolled()));
}

Lowering position_only(Reducer reducer) {
  return [reducer](Builder& b) {
    const Reduction reduction(b);
    reduction.define(0, position_of_extreme(reduction, reducer));
  };
}

Lowering value_and_position(Reducer of_value, Reducer of_position) {
  return [=](Builder& b) {
    const Reduction reduction(b);
    reduction.define(0, reduction.over_elements(of_value));
    reduction.define(1, position_of_extreme(reduction, of_position));
  };
}

Lowering spread(bool take_root) {
  return [take_root](Builder& b) {
    const Reduction reduction(b);
    const Tensor& x = reduction.x;
    if (!is_float(x.dtype)) throw Unsupported("its input is not floating-point");
    // Eager's CPU kernel squares in doubles, and so has their range.
    const bool is_wide = b.device().is_host() && x.dtype != DType::F16;
    const Moments moments = moments_of(b, x, reduction.dims, is_wide ? DType::F64 : x.dtype);
    b.define([&](Point& p) {
      const Scalar count = p.value_of(elements_along(x.sizes, reduction.dims), moments.mean.dtype);
      const Scalar freedom =
          count - (b.has("correction") ? p("correction", count.dtype()) : count.like(1));
      const Scalar variance =
          p(reduction.shaped(moments.squared_deviations)) / maximum(freedom, count.like(0));
      return take_root ? sqrt(variance) : variance;
    });
    reduction.define(1, reduction.shaped(moments.mean));
  };
}

void log_sum_exp(Builder& b) {
  const Reduction reduction(b);
  const Tensor& x = reduction.x;
  const auto element = [&](Point& p) { return p(x).to(reduction.dtype); };
  const Tensor top = reduce(b, Reducer::Max, reduction.dtype, x.sizes, reduction.dims, element);
  const auto finite = [](Scalar value) { return where(is_infinite(value), 0, value); };
  const Tensor sum = reduce(b, Reducer::Sum, reduction.dtype, x.sizes, reduction.dims,
                            [&](Point& p) { return exp(element(p) - finite(p(top))); });
  b.define(
      [&](Point& p) { return log(p(reduction.shaped(sum))) + finite(p(reduction.shaped(top))); });
}

// Eager bounds each logarithm, so that a certain error costs a finite amount.
void binary_cross_entropy(Builder& b) {
  constexpr double kLeastLogarithm = -100;
  constexpr int64_t kNoReduction = 0, kMeanReduction = 1;  // of at::Reduction
  const Tensor x = b.tensor("self"), target = b.tensor("target");
  if (!is_float(x.dtype) || target.dtype != x.dtype)
    throw Unsupported("it takes probabilities of one floating-point type");
  b.require_shape("target", target.sizes, x.sizes);
  const auto loss = [&](Point& p) {
    const Scalar guess = p.checked_probability(p(x)), truth = p.checked_probability(p(target));
    const auto bounded = [](Scalar value) { return maximum(value, value.like(kLeastLogarithm)); };
    const Scalar value =
        (truth - 1) * bounded(apply(OpKind::Log1p, -guess)) - truth * bounded(log(guess));
    return b.has("weight") ? value * p("weight", x.dtype) : value;
  };
  const int64_t reduction = b.integer("reduction");
  if (reduction == kNoReduction) return void(b.define(loss));
  const Dims dims = dims_between(0, x.rank());
  const Tensor losses = b.map(computed(x.dtype), x.sizes, loss);
  const Tensor sum =
      reduce(b, Reducer::Sum, x.dtype, x.sizes, dims, [&](Point& p) { return p(losses); });
  b.define([&](Point& p) {
    const Scalar total = p(squeezed(sum, dims));
    return reduction == kMeanReduction ? total / p.value_of(x.elements(), x.dtype) : total;
  });
}

void softmax(Builder& b) {
  const Tensor x = b.tensor("self");
  const Dims dims = reduced_dims(b, x);
  const Tensor top =
      reduce(b, Reducer::Max, x.dtype, x.sizes, dims, [&](Point& p) { return p(x); });
  const auto weight = [&](Point& p) { return exp(p(x) - p(top)); };
  const Tensor sum = reduce(b, Reducer::Sum, x.dtype, x.sizes, dims, weight);
  b.define([&](Point& p) { return weight(p) * (1 / p(sum)); });
}

void softmax_backward(Builder& b) {
  const Tensor grad = b.tensor("grad_output");
  const Tensor y = b.tensor("output");
  const auto weighted = [&](Point& p) { return p(grad) * p(y).to(grad.dtype); };
  const Tensor sum = reduce(b, Reducer::Sum, grad.dtype, y.sizes, reduced_dims(b, y), weighted);
  b.define([&](Point& p) { return (p(grad) - p(sum)) * p(y).to(grad.dtype); });
}

Tensor define_by_scan(const Reduction& reduction, int position, Reducer reducer,
                      const Formula& formula) {
  Builder& b = reduction.b;
  if (reduction.dtype == DType::Bool) throw Unsupported("it scans booleans");
  const Tensor result = b.allocate(b.result_type(position));
  b.set_result(position, result);
  if (result.elements() == 0) return result;
  b.loop(result.sizes, reduction.dims,
         [&](Point& p) { p.store(result, p.index(), add_scan(p, reducer, formula(p))); });
  return result;
}

Lowering scan(Reducer reducer) {
  return [reducer](Builder& b) {
    const Reduction reduction(b);
    define_by_scan(reduction, 0, reducer,
                   [&](Point& p) { return p.exactly("self", reduction.dtype); });
  };
}

void linear_recurrence(Builder& b) {
  const Tensor terms = b.tensor("self"), factors = b.tensor("factors");
  if (!is_float(terms.dtype) || factors.dtype != terms.dtype || terms.rank() == 0)
    throw Unsupported("it takes rows of one floating-point type");
  const int dim = b.dim("dim", terms.rank());
  const Tensor result = b.allocate(b.result_type());
  b.set_result(0, result);
  if (result.elements() == 0) return;
  const Expr last = terms.sizes[dim] - 1;
  b.loop(terms.sizes, {dim}, [&](Point& p) {
    const bool is_transposed = b.flag("transposed");
    const Shape index = p.with(dim, is_transposed ? last - p[dim] : p[dim]);
    // The first factor meets nothing, so it must not count even if it is infinite.
    const Scalar follows = p.nonnegative(p[dim] - 1);
    const Scalar given =
        is_transposed ? p.at(factors, p.with(dim, index[dim] + 1), follows) : p(factors);
    const Scalar factor = where(follows, given, 0);
    p.store(result, index, add_scan(p, Reducer::Affine, p.at(terms, index), factor));
  });
}

// The latest tie wins, and so does the latest NaN.
Lowering running_extreme(Reducer reducer) {
  return [reducer](Builder& b) {
    const Reduction reduction(b);
    const Tensor& x = reduction.x;
    if (x.rank() == 0) throw Unsupported("it scans a scalar");
    const Tensor extremes = define_by_scan(reduction, 0, reducer, [&](Point& p) { return p(x); });
    define_by_scan(reduction, 1, Reducer::Max, [&](Point& p) {
      const Scalar position = p.value_of(p[reduction.dims[0]]);
      return where(equal(p(x), p(extremes)), position, where(is_nan(p(x)), position, 0));
    });
  };
}

}  // namespace

void add_reductions(Registry& r) {
  using enum Reducer;
  r.add("sum sum.dim_IntList", plain(Sum));
  r.add("prod prod.dim_int", plain(Product));
  r.add("mean mean.dim", mean);
  r.add("max amax", plain(Max));
  r.add("min amin", plain(Min));
  r.add_discontinuous("any any.dim any.dims", truth(Max));
  r.add_discontinuous("all all.dim all.dims", truth(Min));
  r.add_discontinuous("argmax", position_only(ArgMax));
  r.add_discontinuous("argmin", position_only(ArgMin));
  r.add_discontinuous("max.dim", value_and_position(Max, ArgMax));
  r.add_discontinuous("min.dim", value_and_position(Min, ArgMin));
  r.add("var.correction var_mean.correction", spread(false));
  r.add("std.correction std_mean.correction", spread(true));
  r.add("logsumexp", log_sum_exp);
  r.add_discontinuous("binary_cross_entropy", binary_cross_entropy);
  r.add("_softmax", softmax);
  r.add("_softmax_backward_data", softmax_backward);
  r.add("cumsum", scan(Sum));
  r.add("cumprod", scan(Product));
  r.add("logcumsumexp _logcumsumexp", [](Builder& b) {
    if (!is_float(b.tensor("self").dtype)) throw Unsupported("its input is not floating-point");
    scan(LogAddExp)(b);
  });
  r.add("ferrite::linear_recurrence", linear_recurrence);
  r.add_discontinuous("cummax", running_extreme(Max));
  r.add_discontinuous("cummin", running_extreme(Min));
}

}  // namespace ferrite
