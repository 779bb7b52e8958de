#include "lower/atomic_sums.h"

#include <cmath>

#include "ir/layout.h"
#include "lower/reduce.h"
#include "support/integer.h"
#include "sym/substitute.h"

namespace ferrite {
namespace {

// Additions to one cache line take turns, about 2 ns each. Neighbours in a sector go as one.
constexpr double kLineElements = 32, kSectorElements = 8;
constexpr double kTurnsWorthCopies = 3000, kHarmlessTurns = 500;
constexpr double kPointsForEachSum = 8;  // at least, or clearing and adding up would cost more
constexpr double kMostCopies = 1024, kMostCopiedElements = 1 << 18;
constexpr int kPointsInOneCopy = 256;  // along a row, so that a warp's additions stay together

}  // namespace

int64_t AtomicSums::copies(const Builder& b) const {
  const double count = nominal(product(points)), elements = nominal(product(sizes));
  if (!b.lowers_as_for_cuda() || elements == 0 || points.empty()) return 1;
  const bool adds_rows = points.size() > 1 && points.back() == sizes.back();
  const double together = adds_rows ? std::min(nominal(sizes.back()), kSectorElements) : 1;
  const double turns = count / together / std::ceil(elements / kLineElements);
  const double affordable = std::min(kMostCopiedElements, count / kPointsForEachSum) / elements;
  if (turns < kTurnsWorthCopies || affordable < 2) return 1;
  const double copies = std::min({turns / kHarmlessTurns, affordable, kMostCopies});
  return power_of_two_at_most(static_cast<int64_t>(copies));
}

Tensor AtomicSums::sum(Builder& b) const {
  const int64_t count = copies(b);
  Shape all = sizes;
  all.insert(all.begin(), count);
  const Tensor sums = zeros_for_sums(b, dtype, all);
  b.scatter(points, [&](Point& p) {
    auto [index, value, mask] = addition(p);
    const size_t last = points.size() - 1;
    const Expr row = linearize(std::span(p.index()).first(last), std::span(points).first(last));
    const Expr runs = ceil_div(points[last], kPointsInOneCopy);
    index.insert(index.begin(),
                 mod(row * runs + floor_div(p.index()[last], kPointsInOneCopy), count));
    p.accumulate_on_zeros(sums, index, value, mask);
  });
  if (count == 1) return squeezed(sums, {0});
  return squeezed(reduce(b, Reducer::Sum, dtype, all, {0}, [&](Point& p) { return p(sums); }), {0});
}

Tensor zeros_for_sums(Builder& b, DType dtype, const Shape& sizes) {
  return b.initial({dtype, b.device(), sizes, contiguous_strides(sizes)},
                   [&](Point& p) { return p.constant(dtype, 0); });
}

}  // namespace ferrite
