// Each id lists its first tokens in slots, which the result gathers. The rest are added atomically
// into a spill slice that the id claims when its slots run out.
#include "lower/sums_by_id.h"

#include "lower/atomic_sums.h"
#include "lower/reduce.h"

namespace ferrite {
namespace {

// An id has slots for this many times the mean number of its tokens, and at least the fewest.
constexpr int kSlotsPerMean = 2, kFewestSlots = 4;
// Below this many terms, the further launches cost more than the atomics.
// Half types have a wide result to clear and narrow too.
constexpr double kFewestGatheredTerms = 1 << 23, kFewestGatheredHalves = 1 << 21;
constexpr double kShortestGatheredRun = 16;
// With fewer tokens for each id, atomics that need no wider result are as fast.
constexpr double kCrowdedId = 32;
constexpr double kVeryCrowdedId = 512, kSmallTable = 1 << 14;  // tokens, and elements

class SlotLists {
 public:
  SlotLists(Builder& b, const SumsById& sums)
      : b_(b),
        sums_(sums),
        ids_(sums.sizes[sums.dim]),
        slots_(kSlotsPerMean * nominal(sums.tokens) <= kFewestSlots * nominal(ids_)
                   ? kFewestSlots
                   : kSlotsPerMean * ceil_div(max(sums.tokens, 1), max(ids_, 1))),
        spill_count_(floor_div(sums.tokens, slots_ + 1) + 1),
        lists_(b.allocate(DType::I32, {ids_, slots_ + 1})),
        is_late_(b.allocate(DType::Bool, {sums.tokens})),
        counts_(zeros_for_sums(b, DType::I32, {ids_ + 1})),
        claimed_(narrowed(counts_, 0, ids_, 1)) {}

  Tensor sum() const {
    fill_lists();
    const Tensor spilled = spill();
    const int dim = sums_.dim;
    const auto in_slot = [&](Point& p, const Expr& number) {
      Shape index(p.index().begin(), p.index().begin() + spilled.rank());
      const Scalar is_filled = p.at(counts_, {p[dim]}) > p.value_of(number, DType::I32);
      index[dim] = entry(p, p[dim], number, sums_.tokens, is_filled);
      return where(is_filled, sums_.term(p, index, is_filled), 0);
    };
    Tensor listed;
    if (slots_ != kFewestSlots) {
      Shape sizes = sums_.sizes;
      sizes.push_back(slots_);
      const auto element = [&](Point& p) { return in_slot(p, p.index().back()); };
      const Dims last{spilled.rank()};
      listed = squeezed(reduce(b_, Reducer::Sum, sums_.dtype, sizes, last, element), last);
    }
    return b_.map(spilled.dtype, sums_.sizes, [&](Point& p) {
      const Scalar is_full = p.at(counts_, {p[dim]}) > p.value_of(slots_, DType::I32);
      const Shape index = p.with(dim, entry(p, p[dim], slots_, spill_count_, is_full));
      Scalar sum = where(is_full, p.at(spilled, index, is_full), 0);
      if (slots_ != kFewestSlots) return sum + p(listed);
      for (int number = 0; number < kFewestSlots; ++number) sum = sum + in_slot(p, number);
      return sum;
    });
  }

 private:
  Expr entry(Point& p, const Expr& id, const Expr& number, const Expr& bound, Scalar mask) const {
    return p.checked(p.at(lists_, {id, number}, mask), bound, mask);
  }

  void fill_lists() const {
    b_.scatter({sums_.tokens}, [&](Point& p) {
      const auto [id, counts] = sums_.token(p, p[0]);
      const Scalar one = p.constant(DType::I32, 1), slots = p.value_of(slots_, DType::I32);
      const Scalar earlier = p.accumulate(counts_, {id}, one, counts);
      const Scalar claims = counts & equal(earlier, slots);
      const Scalar claim = p.accumulate(claimed_, {0}, one, claims);
      const Scalar is_listed = counts & (earlier <= slots);
      p.store(lists_, {id, p.checked(earlier, slots_ + 1, is_listed)},
              where(claims, claim, p.value_of(p[0], DType::I32)), is_listed);
      p.store(is_late_, {p[0]}, counts & (earlier >= slots));
    });
  }

  Tensor spill() const {
    const int dim = sums_.dim;
    Shape sizes = sums_.sizes;
    sizes[dim] = spill_count_;
    Tensor spilled = b_.allocate(computed(sums_.dtype), sizes);
    b_.scatter(sizes, [&](Point& p) {
      const Scalar is_claimed = p.value_of(p[dim], DType::I32) < p.at(claimed_, {0});
      p.store(spilled, p.index(), p.constant(spilled.dtype, 0), is_claimed);
    });
    sizes[dim] = sums_.tokens;
    b_.scatter(sizes, [&](Point& p) {
      const Scalar is_late = p.at(is_late_, {p[dim]});
      const Expr claim = entry(p, sums_.token(p, p[dim]).id, slots_, spill_count_, is_late);
      p.accumulate(spilled, p.with(dim, claim), sums_.term(p, p.index(), is_late), is_late);
    });
    return spilled;
  }

  Builder& b_;
  const SumsById& sums_;
  Expr ids_, slots_, spill_count_;
  Tensor lists_;  // by id: its tokens, and last its spill slice
  Tensor is_late_;
  Tensor counts_, claimed_;  // side by side, to be cleared at once
};

}  // namespace

bool SumsById::is_worth_gathering(const Builder& b) const {
  const double ids = nominal(sizes[dim]);
  const double run = nominal(product(std::span(sizes).subspan(dim + 1)));
  const double fewest = is_half(dtype) ? kFewestGatheredHalves : kFewestGatheredTerms;
  if (!is_float(dtype) || run < kShortestGatheredRun ||
      nominal(product(sizes)) * nominal(tokens) < fewest * ids || ids == 0) {
    return false;
  }
  // Many tokens for a small table are added to many copies of it.
  if (b.lowers_as_for_cuda() && nominal(product(sizes)) <= kSmallTable &&
      nominal(tokens) >= kVeryCrowdedId * ids)
    return false;
  // Atomics need an fp32 result, which for a half type triples the traffic. The CPU has none.
  return is_half(dtype) || (!b.device().is_host() && nominal(tokens) >= kCrowdedId * ids);
}

Tensor SumsById::gather(Builder& b) const { return SlotLists(b, *this).sum(); }

}  // namespace ferrite
