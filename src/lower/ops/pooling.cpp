// Pooling. A backward gathers from the windows that hold an element, and so needs no atomics.
#include <ranges>

#include "ir/layout.h"
#include "lower/atomic_sums.h"
#include "lower/reduce.h"
#include "lower/registry.h"
#include "support/text.h"
#include "sym/bounds.h"
#include "sym/polynomial.h"

namespace ferrite {
namespace {

constexpr int kUnrolledTaps = 16;
constexpr int kUnrolledInLine = 32;   // as neighbours along it then share their loads
constexpr int kUnrolledChoices = 27;  // taps of a maximum, whose position a loop is slow to find
// The gain in taps that repays storing each pass, and that where the taps would take a loop.
constexpr double kSeparatingGain = 3, kGainOverLoop = 2;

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

// The greatest elements of some windows, and where in its plane each lay.
struct Chosen {
  Tensor values;
  std::optional<Tensor> positions;
};

// A dense type whose dimensions lie in memory as the model's do.
TensorType with_order_of(const TensorType& model, DType dtype, const Shape& sizes) {
  return dense_in_order({dtype, model.device, sizes, contiguous_strides(sizes)},
                        memory_order(model));
}

// A reduction over the taps of each window (forward) or the windows over each input (backward).
class Pooling {
 public:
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

  // Of an input, within its plane.
  Expr position(const Shape& index) const {
    Expr flat;
    for (size_t i = 0; i < dims_.size(); ++i) flat = flat * dims_[i].input + index[first_ + i];
    return flat;
  }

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

  Tensor over_taps(Reducer reducer, const Formula& element, int unrolled = kUnrolledTaps) const {
    const bool is_line =
        std::ranges::count_if(taps_, [&](int dim) { return sizes_[dim] != 1; }) == 1;
    if (is_line) unrolled = kUnrolledInLine;
    return squeezed(reduce(b_, reducer, x_.dtype, sizes_, taps_, element, unrolled), taps_);
  }

  // The maxima and their positions, in straight-line code: for the whole window, or else along one
  // dimension at a time, which makes the same choices. Empty if there are too many taps for that.
  std::optional<Chosen> chosen() const {
    const auto has_few_taps = [&](const Dims& taps, int most) {
      const Expr count = elements_along(sizes_, taps);
      return count.is_constant() && count.constant() <= most;
    };
    const auto is_short = [&](int dim) { return has_few_taps({dim}, kUnrolledInLine); };
    const Dims all = dims_between(0, static_cast<int>(dims_.size()));
    if (!is_worth_separating()) {
      if (!has_few_taps(taps_, kUnrolledChoices)) return {};
      return choose_along(all, {x_, {}});
    }
    if (!std::ranges::all_of(taps_, is_short) ||
        !is_at_most(product(std::span(x_.sizes).subspan(first_)), INT32_MAX))
      return {};
    Chosen so_far{x_, {}};
    for (const int i : all | std::views::reverse) so_far = choose_along({i}, so_far);
    return so_far;
  }

  // Each window's gradient goes to one input, so where windows are many it is better sent there.
  bool is_worth_scattering() const {
    return !b_.options().deterministic && nominal(elements_along(sizes_, taps_)) > kUnrolledChoices;
  }

  Tensor scattered(const Tensor& grad, const Tensor& positions) const {
    Shape planes(x_.sizes.begin(), x_.sizes.begin() + first_);
    const Shape plane(x_.sizes.begin() + first_, x_.sizes.end());
    planes.push_back(product(plane));
    const auto addition = [&](Point& p) {
      Shape index(p.index().begin(), p.index().begin() + first_);
      index.push_back(p.checked(p(positions), planes.back()));
      return Addition{index, p(grad)};
    };
    Tensor sums = AtomicSums{computed(x_.dtype), planes, grad.sizes, addition}.sum(b_);
    sums.sizes = x_.sizes;
    sums.strides = contiguous_strides(x_.sizes);
    return sums;
  }

  Tensor best_tap(const Formula& element, const Formula& position) const {
    return squeezed(reduce_to_label(b_, Reducer::ArgMax, sizes_, taps_, element, position), taps_);
  }

 private:
  // By eager's own rule: a tap wins if it is greater, or NaN.
  std::pair<Scalar, Scalar> choose(Point& p, const Dims& along, const Chosen& among) const {
    Shape taps;
    for (const int i : along) taps.push_back(sizes_[taps_[i]]);
    Scalar best = lowest_like(p.constant(x_.dtype, 0)), is_first = p.constant(DType::Bool, 1);
    Scalar place = p.constant(DType::I32, 0);
    Expr corner;  // from which the places count, so that they are constants
    for (int64_t number = 0; number < product(taps).constant(); ++number) {
      Shape index = p.index();
      const Shape tap = delinearize(number, taps);
      Scalar exists = p.constant(DType::Bool, 1);
      for (size_t i = 0; i < along.size(); ++i)
        exists = exists & move_to_tap(p, along[i], tap[i], index);
      if (number == 0 && !among.positions) corner = position(index);
      const Scalar value = p.at(among.values, index, exists);
      const Scalar own = among.positions ? p.at(*among.positions, index, exists)
                                         : p.value_of(position(index) - corner, DType::I32);
      const Scalar is_better = is_float(x_.dtype) ? (value > best) | is_nan(value) : value > best;
      const Scalar wins = exists & (is_first | is_better);
      best = where(wins, value, best);
      place = where(wins, own, place);
      is_first = is_first & ~exists;
    }
    return {best, p.value_of(corner) + place.to(DType::I64)};
  }

  Chosen choose_along(const Dims& along, const Chosen& among) const {
    Shape sizes = among.values.sizes;
    for (const int i : along) sizes[first_ + i] = sizes_[first_ + i];
    const DType narrow = along.size() == dims_.size() ? DType::I64 : DType::I32;
    const auto part = [&](DType dtype, Scalar std::pair<Scalar, Scalar>::* member) {
      const TensorType type = with_order_of(x_, dtype, sizes);
      return b_.map(type, [&](Point& p) { return choose(p, along, among).*member; });
    };
    return {part(x_.dtype, &std::pair<Scalar, Scalar>::first),
            part(narrow, &std::pair<Scalar, Scalar>::second)};
  }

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

void max_pool(Builder& b, const Pooling& pooling) {
  const Tensor x = b.tensor("self");
  const auto element = [&](Point& p) {
    const auto [index, exists] = pooling.tap(p);
    const Scalar value = p.at(x, index, exists);
    return where(exists, value, lowest_like(value));
  };
  // The least position wins a tie. Padding must lose it, and eager takes the last NaN.
  const auto position = [&](Point& p) {
    const auto [index, exists] = pooling.tap(p);
    Scalar at = p.value_of(pooling.position(index));
    if (is_float(x.dtype)) at = where(is_nan(element(p)), -at, at);
    return where(exists, at, p.value_of(x.elements()));
  };
  if (const std::optional<Chosen> chosen = b.wants(1) ? pooling.chosen() : std::nullopt) {
    b.define(0, [&](Point& p) { return p(chosen->values); });
    b.define(1, [&](Point& p) { return p(chosen->positions.value()); });
    return;
  }
  const Tensor values = pooling.is_worth_separating() ? pooling.over_each_dimension(Reducer::Max, x)
                                                      : pooling.over_taps(Reducer::Max, element);
  const Tensor positions = pooling.best_tap(element, position);
  b.define(0, [&](Point& p) { return p(values); });
  b.define(1, [&](Point& p) { return abs(p(positions)); });
}

void max_pool_backward(Builder& b, const Pooling& pooling) {
  const auto term = [&](Point& p) {
    const auto [window, exists] = pooling.tap(p);
    const Scalar chosen =
        equal(p.at(b.tensor("indices"), window, exists), p.value_of(pooling.position(p.index())));
    return where(exists & chosen, p.at(b.tensor("grad_output"), window, exists), 0);
  };
  Tensor sum;
  const auto scatter = [&] {
    sum = pooling.scattered(b.tensor("grad_output"), b.tensor("indices"));
  };
  if (!pooling.is_worth_scattering() || b.attempt(scatter))
    sum = pooling.over_taps(Reducer::Sum, term, kUnrolledChoices);
  b.define([&](Point& p) { return p(sum); });
}

void average_pool(Builder& b, const Pooling& pooling) {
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

void average_pool_backward(Builder& b, const Pooling& pooling) {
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

void add_pooling(Registry& r) {
  for (const int rank : {2, 3}) {
    const auto in_rank = [rank](void (*lowering)(Builder&, const Pooling&)) {
      return [=](Builder& b) { lowering(b, Pooling(b, rank)); };
    };
    const std::string pool = cat("_pool", rank, "d");
    r.add_discontinuous(cat("max", pool, "_with_indices adaptive_max", pool), in_rank(max_pool));
    r.add(cat("max", pool, "_with_indices_backward adaptive_max", pool, "_backward"),
          in_rank(max_pool_backward));
    r.add(cat("avg", pool, " _adaptive_avg", pool), in_rank(average_pool));
    r.add(cat("avg", pool, "_backward _adaptive_avg", pool, "_backward"),
          in_rank(average_pool_backward));
  }
}

}  // namespace ferrite
