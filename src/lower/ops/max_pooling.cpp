#include <ranges>

#include "ir/layout.h"
#include "lower/atomic_sums.h"
#include "lower/ops/pooling.h"
#include "support/text.h"
#include "sym/bounds.h"

namespace ferrite {
namespace {

constexpr int kUnrolledChoices = 27;  // taps of a maximum, whose position a loop is slow to find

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

class MaxPooling : public Pooling {
 public:
  using Pooling::Pooling;

  // Of an input, within its plane.
  Expr position(const Shape& index) const {
    Expr flat;
    for (size_t i = 0; i < dims_.size(); ++i) flat = flat * dims_[i].input + index[first_ + i];
    return flat;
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
};

void max_pool(Builder& b, const MaxPooling& pooling) {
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

void max_pool_backward(Builder& b, const MaxPooling& pooling) {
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

}  // namespace

void add_max_pooling(Registry& r) {
  for (const int rank : {2, 3}) {
    const std::string pool = cat("max_pool", rank, "d");
    r.add_discontinuous(cat(pool, "_with_indices adaptive_", pool), pool_in_rank(rank, max_pool));
    r.add(cat(pool, "_with_indices_backward adaptive_", pool, "_backward"),
          pool_in_rank(rank, max_pool_backward));
  }
}

}  // namespace ferrite
