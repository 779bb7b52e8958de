// Reductions over consecutive segments of the first dimension.
#include "ir/layout.h"
#include "lower/keys.h"
#include "lower/reduce.h"
#include "lower/registry.h"
#include "lower/segments.h"
#include "sym/bounds.h"

namespace ferrite {
namespace {

Tensor offsets_from(Builder& b, const Tensor& lengths) {
  Tensor offsets = b.allocate(DType::I64, {lengths.sizes[0] + 1});
  b.loop(offsets.sizes, {0}, [&](Point& p) {
    const Scalar follows = p.nonnegative(p[0] - 1);
    const Scalar length = where(follows, p.at(lengths, {p[0] - 1}, follows).to(DType::I64), 0);
    p.store(offsets, {p[0]}, add_scan(p, Reducer::Sum, length));
  });
  return offsets;
}

Segments segments_of(Builder& b, bool checks_total) {
  const Tensor data = b.tensor("data"), given = b.tensor(b.has("offsets") ? "offsets" : "lengths");
  if (b.integer("axis") != 0 || given.rank() != 1 || data.rank() == 0 || !is_float(data.dtype) ||
      (given.dtype != DType::I64 && given.dtype != DType::I32) || given.device != data.device) {
    throw Unsupported("it takes floats, and a vector of integers for their first dimension");
  }
  if (!is_at_most(b.has("offsets") ? 2 : 1, given.sizes[0]) || !is_at_most(1, data.elements()))
    throw Unsupported("it may be empty");
  if (b.has("offsets")) return Segments::between(b, given, data.sizes[0]);
  const Tensor offsets = offsets_from(b, given);
  if (checks_total)
    require_zero(
        b, [&](Point& p) { return p.at(offsets, {given.sizes[0]}) - p.value_of(data.sizes[0]); });
  return Segments::between(b, offsets, data.sizes[0]);
}

void segment_reduce(Builder& b) {
  const std::string kind = b.text("reduce");
  const bool is_least = kind == "min", takes_extremes = is_least || kind == "max";
  if (b.has("indices") || (!takes_extremes && kind != "sum" && kind != "mean"))
    throw Unsupported("it takes no sum, mean, maximum or minimum");
  const Segments segments = segments_of(b, !b.flag("unsafe"));
  const Tensor data = b.tensor("data");
  const Shape others(data.sizes.begin() + 1, data.sizes.end());
  const auto term = [&](Point& p, const Expr& member, const Expr& column, Scalar mask) {
    Shape index = delinearize(column, others);
    index.insert(index.begin(), member);
    const Scalar value = p.at(data, index, mask);
    return takes_extremes ? key_of_extreme(value, is_least) : value;
  };
  const Tensor totals =
      takes_extremes ? segments.reduced(Reducer::Max, key_type(data.dtype), product(others), term)
                     : segments.reduced(Reducer::Sum, data.dtype, product(others), term);
  b.define([&](Point& p) {
    const Scalar total = p.at(totals, {p[0], linearize(std::span(p.index()).subspan(1), others)});
    const double absent = !takes_extremes ? 0 : is_least ? HUGE_VAL : -HUGE_VAL;
    const Scalar initial =
        b.has("initial") ? p.fitting("initial", data.dtype) : p.constant(data.dtype, absent);
    if (takes_extremes) {
      const Scalar key = maximum(total, key_of_extreme(initial, is_least));
      return number_of(is_least ? ~key : key, data.dtype);
    }
    if (kind == "sum") return initial + total;
    const Scalar length = segments.length_of(p, p[0]).to(data.dtype);
    return (initial + total) / (b.has("initial") ? maximum(length, length.like(1)) : length);
  });
}

void segment_reduce_backward(Builder& b) {
  const bool is_mean = b.text("reduce") == "mean";
  if (!is_mean && b.text("reduce") != "sum") throw Unsupported("it is of no sum or mean");
  const Segments segments = segments_of(b, false);
  const Tensor grad = b.tensor("grad"), owners = b.allocate(DType::I64, {b.result_type().sizes[0]});
  b.loop(owners.sizes, {},
         [&](Point& p) { p.store(owners, {p[0]}, segments.segment_of(p, p[0])); });
  b.define([&](Point& p) {
    const Expr owner = p.coordinate(p.at(owners, {p[0]}), grad.sizes[0]);
    const Scalar place = p.value_of(p[0]) - segments.start_of(p, owner);
    const Scalar length = segments.length_of(p, owner), share = p.at(grad, p.with(0, owner));
    return where((place >= 0) & (place < length), is_mean ? share / length.to(grad.dtype) : share,
                 0);
  });
}

}  // namespace

void add_segment_reduce(Registry& r) {
  r.add("segment_reduce", segment_reduce);
  r.add("_segment_reduce_backward", segment_reduce_backward);
}

}  // namespace ferrite
