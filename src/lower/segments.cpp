#include "lower/segments.h"

#include <bit>

#include "lower/reduce.h"

namespace ferrite {
namespace {

// A segment's first members are gathered: this many times the mean length.
constexpr int kSlotsPerMeanLength = 2;
// The rest are reduced in chunks of this many, each of which then takes one atomic operation.
constexpr int kChunk = 8;

Scalar identity_of(Point& p, Reducer reducer, DType dtype) {
  return reducer == Reducer::Sum ? p.constant(dtype, 0) : lowest_like(p.constant(dtype, 0));
}

Scalar combined(Reducer reducer, Scalar a, Scalar b) {
  return reducer == Reducer::Sum ? a + b : maximum(a, b);
}

}  // namespace

Segments::Segments(Builder& b, Tensor offsets, Expr count, Expr members, std::optional<Expr> length)
    : b_(b),
      offsets_(std::move(offsets)),
      count_(std::move(count)),
      members_(std::move(members)),
      length_(std::move(length)) {}

Segments Segments::between(Builder& b, const Tensor& offsets, const Expr& members) {
  Segments segments(b, offsets, offsets.sizes[0] - 1, members);
  segments.has_ends_ = true;
  return segments;
}

Scalar Segments::start_of(Point& p, const Expr& segment) const {
  if (has_ends_) return p.at(offsets_, {segment}).to(DType::I64);
  const Scalar exists = p.nonnegative(count_ - 1 - segment);
  const Scalar given = p.at(offsets_, {segment}, exists).to(DType::I64);
  return where(exists, where(p.nonnegative(segment - 1), given, 0), p.value_of(members_));
}

Scalar Segments::length_of(Point& p, const Expr& segment) const {
  return length_ ? p.value_of(*length_) : start_of(p, segment + 1) - start_of(p, segment);
}

// A binary search for the last segment that starts at or before the member.
Scalar Segments::segment_of(Point& p, const Expr& member) const {
  if (length_) return p.value_of(floor_div(member, *length_));
  const int64_t most =
      count_.is_constant() ? count_.constant() : std::numeric_limits<int32_t>::max();
  b_.require({"the number of segments", count_, 1, most});
  Scalar found = p.constant(DType::I64, 0);
  for (auto step = std::bit_floor<uint64_t>(most - 1); step > 0; step /= 2) {
    const Scalar next = found + static_cast<double>(step);
    const Scalar exists = next < p.value_of(count_);
    const Scalar start = p.at(offsets_, {p.checked(next, count_, exists)}, exists).to(DType::I64);
    found = where(exists & (start <= p.value_of(member)), next, found);
  }
  return found;
}

Tensor Segments::reduced(Reducer reducer, DType dtype, const Expr& width, const Term& term) const {
  if (length_) {
    const auto element = [&](Point& p) { return term(p, p[0] * *length_ + p[2], p[1], {}); };
    return squeezed(reduce(b_, reducer, dtype, {count_, width, *length_}, {2}, element), {2});
  }
  if (is_float(dtype) && b_.options().deterministic && !b_.device().is_host())
    throw Unsupported("the order of its sums would not be deterministic");
  const Expr slots = max(kSlotsPerMeanLength * ceil_div(members_, count_), kChunk);
  const auto element = [&](Point& p) {
    const Scalar length = p.value_of(p.coordinate(length_of(p, p[0]), members_ + 1));
    const Scalar is_filled = p.value_of(p[2]) < length;
    const Expr member = p.checked(start_of(p, p[0]) + p.value_of(p[2]), members_, is_filled);
    return where(is_filled, term(p, member, p[1], is_filled), identity_of(p, reducer, dtype));
  };
  const Tensor rest = reduced_past(slots, reducer, dtype, width, term);
  const Tensor first =
      squeezed(reduce(b_, reducer, dtype, {count_, width, slots}, {2}, element), {2});
  return b_.map(first.dtype, first.sizes, [&](Point& p) {
    const Scalar is_long = length_of(p, p[0]) > p.value_of(slots);
    return combined(reducer, p(first),
                    where(is_long, p.at(rest, p.index(), is_long), identity_of(p, reducer, dtype)));
  });
}

// Only the rows of segments with more than `slots` members are filled. A chunk is no longer than
// the slots, so such members of it all belong to the segment of its first.
Tensor Segments::reduced_past(const Expr& slots, Reducer reducer, DType dtype, const Expr& width,
                              const Term& term) const {
  const Expr chunks = ceil_div(members_, kChunk);
  const Tensor owners = b_.allocate(DType::I64, {chunks});
  b_.loop({chunks}, {}, [&](Point& p) { p.store(owners, {p[0]}, segment_of(p, p[0] * kChunk)); });
  Tensor rest = b_.allocate(computed(dtype), {count_, width});
  b_.scatter(rest.sizes, [&](Point& p) {
    p.store(rest, p.index(), identity_of(p, reducer, dtype),
            length_of(p, p[0]) > p.value_of(slots));
  });
  b_.scatter({chunks, width}, [&](Point& p) {
    const Expr owner = p.coordinate(p.at(owners, {p[0]}), count_);
    const Scalar begin = start_of(p, owner) + p.value_of(slots), end = start_of(p, owner + 1);
    const Scalar identity = identity_of(p, reducer, dtype);
    Scalar total = identity;
    for (int i = 0; i < kChunk; ++i) {
      const Expr member = p[0] * kChunk + i;
      const Scalar is_past = (begin <= p.value_of(member)) & (p.value_of(member) < end) &
                             p.nonnegative(members_ - 1 - member);
      total = combined(reducer, total,
                       where(is_past, term(p, member, p[1], is_past).to(dtype), identity));
    }
    const Scalar has_any = begin < minimum(end, p.value_of((p[0] + 1) * kChunk));
    if (reducer == Reducer::Sum) {
      p.accumulate(rest, {owner, p[1]}, total, has_any);
    } else {
      p.keep_greater(rest, {owner, p[1]}, total, has_any);
    }
  });
  return rest;
}

void require_zero(Builder& b, const Formula& integer) {
  const Tensor checked = b.allocate(DType::I64, {});
  b.loop({}, {}, [&](Point& p) { p.store(checked, {}, p.value_of(p.checked(integer(p), 1))); });
}

}  // namespace ferrite
