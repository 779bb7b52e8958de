#include "lower/ops/pooling.h"
#include "support/text.h"

namespace ferrite {
namespace {

class AveragePooling : public Pooling {
 public:
  using Pooling::Pooling;

  Scalar divisor(Point& p, const Shape& window) const {
    if (b_.has("divisor_override")) return p("divisor_override", x_.dtype);
    Scalar count = p.constant(x_.dtype, 1);
    for (size_t i = 0; i < dims_.size(); ++i) {
      const Span span = dims_[i].window(window[first_ + i]);
      const int64_t margin = b_.flag("count_include_pad") ? dims_[i].padding : 0;
      const Expr length = min(span.end, dims_[i].input + margin) - max(span.first, -margin);
      count = count * p.value_of(length, x_.dtype);
    }
    return count;
  }
};

void average_pool(Builder& b, const AveragePooling& pooling) {
  const Tensor x = b.tensor("self");
  if (!is_float(x.dtype)) throw Unsupported("it averages integers");
  const auto element = [&](Point& p) {
    const auto [index, exists] = pooling.tap(p);
    return where(exists, p.at(x, index, exists), 0);
  };
  const Tensor sum = pooling.is_worth_separating() ? pooling.over_each_dimension(Reducer::Sum, x)
                                                   : pooling.over_taps(Reducer::Sum, element);
  b.define([&](Point& p) { return p(sum) / pooling.divisor(p, p.index()); });
}

void average_pool_backward(Builder& b, const AveragePooling& pooling) {
  const Tensor grad = b.tensor("grad_output");
  if (!is_float(grad.dtype)) throw Unsupported("it averages integers");
  const auto share = [&](Point& p) { return p(grad) / pooling.divisor(p, p.index()); };
  const auto element = [&](Point& p) {
    const auto [window, exists] = pooling.tap(p);
    return where(exists, p.at(grad, window, exists) / pooling.divisor(p, window), 0);
  };
  const Tensor sum = pooling.is_worth_separating()
                         ? pooling.over_each_dimension(
                               Reducer::Sum, b.map(computed(grad.dtype), grad.sizes, share))
                         : pooling.over_taps(Reducer::Sum, element);
  b.define([&](Point& p) { return p(sum); });
}

}  // namespace

void add_average_pooling(Registry& r) {
  for (const int rank : {2, 3}) {
    const std::string pool = cat("avg_pool", rank, "d");
    r.add(cat(pool, " _adaptive_", pool), pool_in_rank(rank, average_pool));
    r.add(cat(pool, "_backward _adaptive_", pool, "_backward"),
          pool_in_rank(rank, average_pool_backward));
  }
}

}  // namespace ferrite
