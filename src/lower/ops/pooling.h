// The windows of a pool. A backward gathers from those that hold an element.
#pragma once

#include <algorithm>

#include "lower/reduce.h"
#include "lower/registry.h"
#include "sym/polynomial.h"

namespace ferrite {

// Coordinates first, first + step, ... below `end`.
struct Span {
  Expr first, end;
  int64_t step = 1;
};

// How one dimension is pooled.
struct Pooled {
  Expr input, output;
  bool adaptive = false;
  int64_t kernel = 1, stride = 1, padding = 0, dilation = 1;

  int64_t reach() const { return (kernel - 1) * dilation + 1; }

  // The inputs in window `o`, padding included.
  Span window(const Expr& o) const {
    if (adaptive) return {floor_div(o * input, output), ceil_div((o + 1) * input, output)};
    return {o * stride - padding, o * stride - padding + reach(), dilation};
  }

  // The windows that reach over input `i`; some may not exist.
  Span windows_over(const Expr& i) const {
    if (adaptive) return {floor_div(i * output, input), ceil_div((i + 1) * output, input)};
    return {floor_div(i + padding - reach() + stride, stride), floor_div(i + padding, stride) + 1};
  }

  // The longest that those spans get.
  Expr taps() const { return adaptive ? longest(input, output) : kernel; }
  Expr overlaps() const { return adaptive ? longest(output, input) : ceil_div(reach(), stride); }

  static Expr longest(const Expr& of, const Expr& parts) {
    return exact_quotient(of, parts).value_or(ceil_div(of, parts) + 1);
  }
};

// A reduction over the taps of each window (forward) or the windows over each input (backward).
class Pooling {
 public:
  static constexpr int kUnrolledTaps = 16;
  static constexpr int kUnrolledInLine = 32;  // as neighbours along it then share their loads

  Pooling(Builder& b, int spatial_rank)
      : b_(b), backward_(b.has("grad_output")), x_(b.tensor("self")) {
    const Shape output = backward_ ? b.tensor("grad_output").sizes : b.result_type().sizes;
    const auto setting = [&](std::string_view name, int i, int64_t absent) {
      const std::vector<int64_t> values = b.integers(name);
      return values.empty() ? absent : values[values.size() == 1 ? 0 : i];
    };
    first_ = x_.rank() - spatial_rank;
    sizes_ = backward_ ? x_.sizes : output;
    for (int i = 0; i < spatial_rank; ++i) {
      const int64_t kernel = setting("kernel_size", i, 1);
      dims_.push_back({x_.sizes[first_ + i], output[first_ + i], !b.has("kernel_size"), kernel,
                       setting("stride", i, kernel), setting("padding", i, 0),
                       setting("dilation", i, 1)});
      sizes_.push_back(backward_ ? dims_[i].overlaps() : dims_[i].taps());
    }
    taps_ = dims_between(x_.rank(), x_.rank() + spatial_rank);
  }

  // The index on the other side that a tap stands for, and whether it exists.
  std::pair<Shape, Scalar> tap(Point& p) const {
    Shape index(p.index().begin(), p.index().begin() + x_.rank());
    Scalar exists = p.constant(DType::Bool, 1);
    for (size_t i = 0; i < dims_.size(); ++i)
      exists = exists & move_to_tap(p, i, p[taps_[i]], index);
    return {index, exists};
  }

  // Whether a pass for each dimension takes far fewer taps, as for wide windows that overlap.
  bool is_worth_separating() const {
    // The gain in taps that repays storing each pass, and that where the taps would take a loop.
    constexpr double kSeparatingGain = 3, kGainOverLoop = 2;
    Shape sizes = backward_ ? b_.tensor("grad_output").sizes : x_.sizes;
    double separate = 0;
    for (size_t i = dims_.size(); i-- > 0;) {
      sizes[first_ + i] = sizes_[first_ + i];
      separate += nominal(product(sizes) * sizes_[taps_[i]]);
    }
    const bool loops = nominal(elements_along(sizes_, taps_)) > kUnrolledTaps;
    return (loops ? kGainOverLoop : kSeparatingGain) * separate < nominal(product(sizes_));
  }

  // The sum or the maximum of `source` over the taps.
  Tensor over_each_dimension(Reducer reducer, Tensor source) const {
    const int rank = x_.rank();
    for (size_t i = dims_.size(); i-- > 0;) {
      Shape sizes = source.sizes;
      sizes[first_ + i] = sizes_[first_ + i];
      sizes.push_back(sizes_[taps_[i]]);
      const auto element = [&](Point& p) {
        Shape index(p.index().begin(), p.index().begin() + rank);
        const Scalar exists = move_to_tap(p, i, p[rank], index);
        const Scalar value = p.at(source, index, exists);
        return where(exists, value, reducer == Reducer::Sum ? value.like(0) : lowest_like(value));
      };
      source =
          squeezed(reduce(b_, reducer, x_.dtype, sizes, {rank}, element, kUnrolledInLine), {rank});
    }
    return source;
  }

  Tensor over_taps(Reducer reducer, const Formula& element, int unrolled = kUnrolledTaps) const {
    const bool is_line =
        std::ranges::count_if(taps_, [&](int dim) { return sizes_[dim] != 1; }) == 1;
    if (is_line) unrolled = kUnrolledInLine;
    return squeezed(reduce(b_, reducer, x_.dtype, sizes_, taps_, element, unrolled), taps_);
  }

 protected:
  // Changes the index along pooled dimension `i`, and returns whether the tap exists.
  Scalar move_to_tap(Point& p, size_t i, const Expr& tap, Shape& index) const {
    Expr& coordinate = index[first_ + i];
    const Span span = backward_ ? dims_[i].windows_over(coordinate) : dims_[i].window(coordinate);
    coordinate = span.first + tap * span.step;
    return p.nonnegative(span.end - 1 - coordinate) &
           p.within(coordinate, backward_ ? dims_[i].output : dims_[i].input);
  }

  Builder& b_;
  bool backward_;
  Tensor x_;
  int first_ = 0;
  std::vector<Pooled> dims_;
  Shape sizes_;
  Dims taps_;
};

// The lowering for pools over this many dimensions.
template <class Kind>
Lowering pool_in_rank(int rank, void (*lowering)(Builder&, const Kind&)) {
  return [=](Builder& b) { lowering(b, Kind(b, rank)); };
}

}  // namespace ferrite
