// Binary search.
#include "lower/registry.h"
#include "lower/views.h"

namespace ferrite {
namespace {

constexpr int64_t kLongestSequence = 1 << 20;

// Takes the very steps that eager does, so that it agrees on NaN and on a sequence out of order.
void search(Builder& b, const Tensor& sequence, bool is_right) {
  const Tensor x = b.tensor("self");
  if (sequence.rank() == 0 || sequence.dtype != x.dtype || x.dtype == DType::Bool)
    throw Unsupported("it takes a sequence of the values' own type");
  const Expr& length = sequence.sizes.back();
  if (!length.is_constant() || length == 0 || length.constant() > kLongestSequence)
    throw Unsupported("the sequence is empty, very long, or of a symbolic length");
  if (sequence.rank() > 1) {
    if (x.rank() != sequence.rank()) throw Unsupported("the sequences do not match the values");
    const Dims last{x.rank() - 1};
    b.require_shape("self", squeezed(x, last).sizes, squeezed(sequence, last).sizes);
  }
  b.define([&](Point& p) {
    const Scalar value = p(x);
    Scalar start = p.constant(DType::I32, 0), end = p.value_of(length, DType::I32);
    for (auto left = static_cast<uint64_t>(length.constant()); left > 0; left /= 2) {
      const Scalar is_open = start < end;
      const Scalar middle = (start + end) >> 1;
      Shape index = sequence.rank() > 1 ? p.index() : Shape{0};
      index.back() = p.coordinate(minimum(middle, p.value_of(length - 1, DType::I32)), length);
      const Scalar met = p.at(sequence, index);
      const Scalar is_past = is_right ? met > value : met >= value;
      start = where(is_open & ~is_past, middle + 1, start);
      end = where(is_past, middle, end);
    }
    return start;
  });
}

}  // namespace

void add_searching(Registry& r) {
  r.add_discontinuous("searchsorted.Tensor", [](Builder& b) {
    const std::string side = b.text("side");
    const bool is_valid = !b.has("side") || side == "right" || (side == "left" && !b.flag("right"));
    if (b.has("sorter") || !is_valid) throw Unsupported("it has a sorter, or no valid side");
    search(b, b.tensor("sorted_sequence"), b.flag("right") || side == "right");
  });
  r.add_discontinuous("bucketize.Tensor", [](Builder& b) {
    if (b.tensor("boundaries").rank() != 1) throw Unsupported("`boundaries` is not a vector");
    search(b, b.tensor("boundaries"), b.flag("right"));
  });
}

}  // namespace ferrite
