// Layer, group and batch norm, forward and backward.
#include "lower/reduce.h"
#include "lower/registry.h"

namespace ferrite {
namespace {

// Both broadcast against the input.
struct Statistics {
  Tensor mean, inverse_deviation;

  Scalar normalize(Point& p, const Tensor& x) const {
    return (p(x) - p(mean).to(x.dtype)) * p(inverse_deviation).to(x.dtype);
  }
};

Tensor inverse_deviation_of(Builder& b, const Shape& sizes, DType dtype, const Formula& variance) {
  return b.map(computed(dtype), sizes, [&](Point& p) {
    p.be_strict();
    return rsqrt(variance(p).to(dtype) + p("eps", dtype));
  });
}

Statistics statistics_of(Builder& b, const Tensor& x, const Dims& dims, const Moments& moments) {
  return {moments.mean, inverse_deviation_of(b, moments.mean.sizes, x.dtype, [&](Point& p) {
            return p(moments.squared_deviations) /
                   p.value_of(elements_along(x.sizes, dims), x.dtype);
          })};
}

// An optional parameter, whose one dimension is followed by `trailing` broadcast ones.
Scalar parameter(Builder& b, Point& p, std::string_view name, DType dtype, int trailing,
                 double absent) {
  if (!b.has(name)) return p.constant(dtype, absent);
  return p(unsqueezed(b.tensor(name), dims_between(1, 1 + trailing))).to(dtype);
}

Scalar scaled_and_shifted(Builder& b, Point& p, Scalar value, Scalar scale, int trailing) {
  if (!b.has("bias")) return value * scale;
  return fma(value, scale, parameter(b, p, "bias", value.dtype(), trailing, 0));
}

void define_from(Builder& b, int result, const Tensor& value) {
  b.define(result, [&](Point& p) { return p(value); });
}

// The input's gradient, from the normalised value's and the sums over its group.
Scalar input_gradient(Scalar grad, Scalar normalized, Scalar grad_sum, Scalar dot, Scalar count) {
  const Scalar share = 1 / count;
  return fma(normalized, -(dot * share), grad - grad_sum * share);
}

Dims normalized_dims(const Builder& b, const Tensor& x) {
  return dims_between(x.rank() - static_cast<int>(b.list("normalized_shape").size()), x.rank());
}

// Of eager's layer and group norms, only the CPU's take parameters of another type than the input.
void require_one_type(const Builder& b, const Tensor& x) {
  for (const char* name : {"weight", "bias"}) {
    if (!b.device().is_host() && b.has(name) && b.tensor(name).dtype != x.dtype) {
      throw Unsupported("its parameters have another type than its input");
    }
  }
}

void layer_norm(Builder& b) {
  const Tensor x = b.tensor("input");
  require_one_type(b, x);
  const Dims dims = normalized_dims(b, x);
  const Statistics statistics = statistics_of(b, x, dims, moments_of(b, x, dims, x.dtype));
  b.define([&](Point& p) {
    const Scalar weight = parameter(b, p, "weight", x.dtype, 0, 1);
    return scaled_and_shifted(b, p, statistics.normalize(p, x), weight, 0);
  });
  define_from(b, 1, statistics.mean);
  define_from(b, 2, statistics.inverse_deviation);
}

void layer_norm_backward(Builder& b) {
  const Tensor x = b.tensor("input");
  const Tensor grad = b.tensor("grad_out");
  const Statistics statistics{b.tensor("mean"), b.tensor("rstd")};
  const Dims dims = normalized_dims(b, x);
  const Dims rows = other_dims(dims, x.rank());
  const auto sum = [&](const Dims& over, const Formula& element) {
    return reduce(b, Reducer::Sum, x.dtype, x.sizes, over, element);
  };
  const auto weighted = [&](Point& p) {
    return p(grad) * parameter(b, p, "weight", x.dtype, 0, 1);
  };
  const Tensor grad_sum = sum(dims, weighted);
  const Tensor dot = sum(dims, [&](Point& p) { return weighted(p) * statistics.normalize(p, x); });
  b.define([&](Point& p) {
    const Scalar count = p.value_of(elements_along(x.sizes, dims), x.dtype);
    return input_gradient(weighted(p), statistics.normalize(p, x), p(grad_sum), p(dot), count) *
           p(statistics.inverse_deviation).to(x.dtype);
  });
  const Tensor of_weight =
      sum(rows, [&](Point& p) { return p(grad) * statistics.normalize(p, x); });
  define_from(b, 1, squeezed(of_weight, rows));
  define_from(b, 2, squeezed(sum(rows, [&](Point& p) { return p(grad); }), rows));
}

// From [batch, channel, ...] to [batch, group, channel within it, ...].
Point in_groups(Point& p, const Expr& group_size) {
  Shape index = p.with(1, mod(p[1], group_size));
  index.insert(index.begin() + 1, floor_div(p[1], group_size));
  return p.moved_to(std::move(index));
}

void group_norm(Builder& b) {
  const Tensor x = unflattened(b.tensor("input"), 1, b.size("group"));
  require_one_type(b, x);
  const Dims dims = dims_between(2, x.rank());
  const Statistics statistics = statistics_of(b, x, dims, moments_of(b, x, dims, x.dtype));
  b.define([&](Point& p) {
    Point grouped = in_groups(p, x.sizes[2]);
    const Scalar scale =
        grouped(statistics.inverse_deviation) * parameter(b, p, "weight", x.dtype, x.rank() - 3, 1);
    return scaled_and_shifted(b, p, grouped(x) - grouped(statistics.mean), scale, x.rank() - 3);
  });
  define_from(b, 1, squeezed(statistics.mean, dims));
  define_from(b, 2, squeezed(statistics.inverse_deviation, dims));
}

void group_norm_backward(Builder& b) {
  const Expr groups = b.size("group");
  const Tensor x = unflattened(b.tensor("input"), 1, groups);
  const Tensor grad = unflattened(b.tensor("grad_out"), 1, groups);
  const Dims dims = dims_between(2, x.rank());
  const Dims space = dims_between(3, x.rank());
  const Statistics statistics{unsqueezed(b.tensor("mean"), dims),
                              unsqueezed(b.tensor("rstd"), dims)};
  const auto weight = [&](Point& p) {
    if (!b.has("weight")) return p.constant(x.dtype, 1);
    return p.at(b.tensor("weight"), {p[1] * x.sizes[2] + p[2]}).to(x.dtype);
  };
  // Sums over space serve both the input's gradient and the parameters'.
  const Tensor grad_sums =
      reduce(b, Reducer::Sum, x.dtype, x.sizes, space, [&](Point& p) { return p(grad); });
  const Tensor dots = reduce(b, Reducer::Sum, x.dtype, x.sizes, space,
                             [&](Point& p) { return p(grad) * statistics.normalize(p, x); });
  const auto over_group = [&](const Tensor& sums) {
    return reduce(b, Reducer::Sum, x.dtype, sums.sizes, {2},
                  [&](Point& p) { return p(sums) * weight(p); });
  };
  const Tensor grad_sum = over_group(grad_sums);
  const Tensor dot = over_group(dots);
  b.define([&](Point& point) {
    Point p = in_groups(point, x.sizes[2]);
    const Scalar count = p.value_of(elements_along(x.sizes, dims), x.dtype);
    return input_gradient(p(grad) * weight(p), statistics.normalize(p, x), p(grad_sum), p(dot),
                          count) *
           p(statistics.inverse_deviation).to(x.dtype);
  });
  for (const auto& [result, sums] : {std::pair{1, dots}, std::pair{2, grad_sums}}) {
    const Tensor total = squeezed(reduce(b, Reducer::Sum, x.dtype, sums.sizes, {0},
                                         [&sums = sums](Point& p) { return p(sums); }),
                                  space);
    b.define(result, [&](Point& p) {
      return p.at(total, {0, floor_div(p[0], x.sizes[2]), mod(p[0], x.sizes[2])});
    });
  }
}

Statistics running_statistics(Builder& b, const Tensor& x, const Dims& dims) {
  const Tensor variance = unsqueezed(b.tensor("running_var"), dims);
  const Tensor inverse =
      inverse_deviation_of(b, variance.sizes, x.dtype, [&](Point& p) { return p(variance); });
  // Channels-last, each element would take a root of its own, which soon costs more than a launch.
  constexpr double kManyElements = 1 << 22;
  if (x.strides[1] == 1 && nominal(x.elements()) >= kManyElements) b.keep_stored(inverse);
  return {unsqueezed(b.tensor("running_mean"), dims), inverse};
}

void define_running(Builder& b, int result, std::string_view name, const Formula& batch) {
  b.define(result, [&](Point& p) {
    const DType dtype = b.result_type(result).dtype;
    if (!b.flag("training")) return p(name, dtype);
    const Scalar momentum = p("momentum", dtype);
    return fma(batch(p).to(dtype), momentum, (1 - momentum) * p(name, dtype));
  });
}

void batch_norm(Builder& b) {
  const Tensor x = b.tensor("input");
  const Dims dims = other_dims({1}, x.rank());
  const Moments moments = moments_of(b, x, dims, x.dtype);
  const Statistics statistics =
      b.flag("training") ? statistics_of(b, x, dims, moments) : running_statistics(b, x, dims);
  const Tensor result = b.define([&](Point& p) {
    const Scalar scale =
        p(statistics.inverse_deviation) * parameter(b, p, "weight", x.dtype, x.rank() - 2, 1);
    return scaled_and_shifted(b, p, p(x) - p(statistics.mean).to(x.dtype), scale, x.rank() - 2);
  });
  // Fresh statistics scale by just under 1. Unrounded, that would break every tie of the next
  // addition downwards, and the bias would grow from block to block.
  if (!b.flag("training")) b.keep_rounding(result);
  define_from(b, 1, squeezed(statistics.mean, dims));
  define_from(b, 2, squeezed(statistics.inverse_deviation, dims));
  define_running(b, 3, "running_mean", [&](Point& p) { return p(squeezed(moments.mean, dims)); });
  define_running(b, 4, "running_var", [&](Point& p) {
    return p(squeezed(moments.squared_deviations, dims)) /
           p.value_of(elements_along(x.sizes, dims) - 1, x.dtype);
  });
}

void batch_norm_backward(Builder& b) {
  const Tensor x = b.tensor("input");
  const Tensor grad = b.tensor("grad_out");
  const Dims dims = other_dims({1}, x.rank());
  const bool training = b.flag("train");
  const Statistics statistics = training ? Statistics{unsqueezed(b.tensor("save_mean"), dims),
                                                      unsqueezed(b.tensor("save_invstd"), dims)}
                                         : running_statistics(b, x, dims);
  const Tensor grad_sum =
      reduce(b, Reducer::Sum, x.dtype, x.sizes, dims, [&](Point& p) { return p(grad); });
  const Tensor dot = reduce(b, Reducer::Sum, x.dtype, x.sizes, dims,
                            [&](Point& p) { return p(grad) * statistics.normalize(p, x); });
  b.define([&](Point& p) {
    const Scalar scale = p(statistics.inverse_deviation).to(x.dtype) *
                         parameter(b, p, "weight", x.dtype, x.rank() - 2, 1);
    if (!training) return p(grad) * scale;
    const Scalar count = p.value_of(elements_along(x.sizes, dims), x.dtype);
    return input_gradient(p(grad), statistics.normalize(p, x), p(grad_sum), p(dot), count) * scale;
  });
  define_from(b, 1, squeezed(dot, dims));
  define_from(b, 2, squeezed(grad_sum, dims));
}

}  // namespace

void add_norms(Registry& r) {
  r.add("native_layer_norm", layer_norm);
  r.add("native_layer_norm_backward", layer_norm_backward);
  r.add("native_group_norm", group_norm);
  r.add("native_group_norm_backward", group_norm_backward);
  r.add(
      "_native_batch_norm_legit_functional _native_batch_norm_legit_no_training "
      "_native_batch_norm_legit.no_stats",
      batch_norm);
  r.add("native_batch_norm_backward", batch_norm_backward);
}

}  // namespace ferrite
