// topk and sort of rows that fit a block.
//
// PyTorch promises no order among ties, but each of its kernels has one, and a program may rest on
// it unawares. These give CUDA's. Elsewhere only a stable sort has the same.
#include <bit>

#include "lower/keys.h"
#include "lower/reduce.h"
#include "lower/registry.h"
#include "lower/sorting_network.h"

namespace ferrite {
namespace {

// Selection sweeps the row once for each result, and ranking once for each element.
constexpr int64_t kMostSelected = 32;
constexpr int64_t kLongestSelectedRow = 4096;
constexpr int64_t kLongestRankedRow = 128;
// CUDA sorts up to this many with a network of this width, unless it is asked to be stable.
constexpr int64_t kNetworkWidth = 32;

bool orders_ties_as_cuda(const Builder& b) {
  return b.device().type == "cuda" || b.options().enabled.contains(b.node().short_name());
}

// The rows of `self` along `dim`.
struct Rows {
  Rows(const Builder& b, bool descending)
      : x(b.tensor("self")), dim(b.dim("dim", x.rank())), descends(descending) {
    if (x.rank() == 0 || x.elements() == 0 || x.dtype == DType::Bool)
      throw Unsupported("it has no rows of numbers");
  }

  Shape with_length(const Expr& length) const {
    Shape sizes = x.sizes;
    sizes[dim] = length;
    return sizes;
  }

  // It rises along the sorted row, and is the same for both zeros.
  Scalar sort_key(Scalar value) const {
    const Scalar key = key_of(is_float(value.dtype()) ? where(equal(value, 0), 0, value) : value);
    return descends ? ~key : key;
  }

  Tensor x;
  int dim;
  bool descends;
};

// Packs an element into one integer, which is greater the sooner topk takes it. No two are equal.
class Priority {
 public:
  explicit Priority(const Rows& rows) : dtype_(rows.x.dtype), descends_(rows.descends) {
    // The low bits of a widened half say nothing, and may hold the position.
    const int spare = dtype_ == DType::BF16 ? 16 : dtype_ == DType::F16 ? 13 : 0;
    const Expr& length = rows.x.sizes[rows.dim];
    is_narrow_ = spare > 0 && length.is_constant() && length.constant() <= int64_t{1} << spare;
    positions_ = is_narrow_ ? (1 << spare) - 1 : std::numeric_limits<uint32_t>::max();
  }

  DType type() const { return is_narrow_ ? DType::I32 : DType::I64; }

  Scalar of(Scalar value, Scalar position) const {
    const Scalar key = descends_ ? key_of(value) : ~key_of(value);
    const Scalar high = is_narrow_ ? key : key.to(DType::I64) << 32;
    return (high | high.like(positions_)) ^ position.to(type());
  }

  Scalar position(Scalar word) const { return (~word & word.like(positions_)).to(DType::I32); }
  Scalar rank_key(Scalar word) const { return word | word.like(positions_); }

  Scalar value(Scalar word) const {
    const Scalar key = is_narrow_ ? word : (word >> 32).to(DType::I32);
    const Scalar number = number_of(descends_ ? key : ~key, dtype_);
    if (!is_narrow_) return number;
    return (number.reinterpreted(DType::I32) & key.like(-positions_ - 1)).reinterpreted(DType::F32);
  }

 private:
  DType dtype_;
  bool descends_;
  bool is_narrow_;
  double positions_;  // the mask of their bits
};

// The `count` greatest priorities of each row, in falling order.
Tensor select_greatest(Builder& b, const Rows& rows, const Priority& priority, int64_t count) {
  Tensor chosen = b.allocate(priority.type(), rows.with_length(count));
  b.loop(rows.x.sizes, {rows.dim}, [&](Point& p) {
    const Scalar word = priority.of(p(rows.x), p.value_of(p[rows.dim]));
    Scalar latest = add_reduce(p, Reducer::Max, word);
    p.store(chosen, p.with(rows.dim, 0), latest);
    for (int64_t place = 1; place < count; ++place) {
      // Subtracting this wraps the words that are taken round to below all the others.
      const Scalar origin = latest + lowest_like(word);
      latest = add_reduce(p, Reducer::Max, word - origin) + origin;
      p.store(chosen, p.with(rows.dim, place), latest);
    }
  });
  return chosen;
}

// CUDA lists what beats the last result by position, then what ties with it, and then sorts that.
std::vector<Keyed> in_cudas_order(const std::vector<Scalar>& words, const Rows& rows,
                                  const Priority& priority, bool is_sorted) {
  std::vector<Keyed> entries;
  for (const Scalar word : words) {
    const Scalar position = priority.position(word);
    const Scalar ties = equal(priority.rank_key(word), priority.rank_key(words.back()));
    entries.push_back({where(ties, position, position + lowest_like(position)), word});
  }
  entries = bitonic_sort(entries, std::bit_ceil(entries.size()));
  if (!is_sorted) return entries;
  for (Keyed& entry : entries) entry.key = rows.sort_key(priority.value(entry.payload));
  return bitonic_sort(entries, kNetworkWidth);
}

void top_k(Builder& b) {
  if (!orders_ties_as_cuda(b)) throw Unsupported("PyTorch's partial sort is faster here");
  const Rows rows(b, b.flag("largest"));
  const int64_t count = b.integer("k");
  const Expr& length = rows.x.sizes[rows.dim];
  if (count < 1 || count > kMostSelected || nominal(length) > kLongestSelectedRow ||
      key_type(rows.x.dtype) != DType::I32) {
    throw Unsupported("it takes many, from long rows, or of a 64-bit type");
  }
  b.require({"the length of a row", length, count, std::numeric_limits<int32_t>::max()});
  const Priority priority(rows);
  const Tensor falling = select_greatest(b, rows, priority, count);
  Tensor ordered = falling;
  if (count > 1) {
    ordered = b.allocate(priority.type(), falling.sizes);
    b.loop(rows.with_length(1), {}, [&](Point& p) {
      std::vector<Scalar> words;
      for (int64_t i = 0; i < count; ++i) words.push_back(p.at(falling, p.with(rows.dim, i)));
      int64_t place = 0;
      for (const Keyed& entry : in_cudas_order(words, rows, priority, b.flag("sorted")))
        p.store(ordered, p.with(rows.dim, place++), entry.payload);
    });
  }
  b.define(0, [&](Point& p) { return priority.value(p(ordered)); });
  b.define(1, [&](Point& p) { return priority.position(p(ordered)); });
}

void sort_by_network(Builder& b, const Rows& rows, int64_t length) {
  const Tensor order = b.allocate(DType::I32, rows.x.sizes);
  b.loop(rows.with_length(1), {}, [&](Point& p) {
    std::vector<Keyed> entries;
    for (int64_t i = 0; i < length; ++i)
      entries.push_back(
          {rows.sort_key(p.at(rows.x, p.with(rows.dim, i))), p.value_of(i, DType::I32)});
    int64_t place = 0;
    for (const Keyed& entry : bitonic_sort(entries, kNetworkWidth))
      p.store(order, p.with(rows.dim, place++), entry.payload);
  });
  b.define(
      0, [&](Point& p) { return p.at(rows.x, p.with(rows.dim, p.coordinate(p(order), length))); });
  b.define(1, [&](Point& p) { return p(order); });
}

// An element's place is the number of those that go before it.
void sort_by_rank(Builder& b, const Rows& rows, int64_t length) {
  const int rank = rows.x.rank();
  // Stored, as each is read many times.
  const Tensor keys = b.allocate(key_type(rows.x.dtype), rows.x.sizes);
  b.loop(keys.sizes, {}, [&](Point& p) { p.store(keys, p.index(), rows.sort_key(p(rows.x))); });
  Shape pairs = keys.sizes;
  pairs.emplace_back(length);
  const auto goes_before = [&](Point& p) {
    Shape index(p.index().begin(), p.index().begin() + rank);
    const Scalar own = p.at(keys, index);
    index[rows.dim] = p[rank];
    const Scalar other = p.at(keys, index);
    return (other < own) | (equal(other, own) & p.nonnegative(p[rows.dim] - p[rank] - 1));
  };
  const Tensor places =
      squeezed(reduce(b, Reducer::Sum, DType::I32, pairs, {rank}, goes_before), {rank});
  const Tensor values = b.allocate(b.result_type(0)), indices = b.allocate(b.result_type(1));
  b.scatter(keys.sizes, [&](Point& p) {
    const Shape index = p.with(rows.dim, p.coordinate(p(places), length));
    p.store(values, index, p(rows.x));
    p.store(indices, index, p.value_of(p[rows.dim]));
  });
  b.set_result(0, values);
  b.set_result(1, indices);
}

void sort_rows(Builder& b) {
  const Rows rows(b, b.flag("descending"));
  const Expr& length = rows.x.sizes[rows.dim];
  if (!length.is_constant() || length.constant() > kLongestRankedRow)
    throw Unsupported("its rows are long, or of a symbolic length");
  const bool is_stable = b.flag("stable");
  if (!is_stable && !orders_ties_as_cuda(b)) throw Unsupported("it is not stable");
  if (is_stable || length.constant() > kNetworkWidth)
    return sort_by_rank(b, rows, length.constant());
  sort_by_network(b, rows, length.constant());
}

}  // namespace

void add_sorting(Registry& r) {
  r.add_discontinuous("topk", top_k);
  r.add_discontinuous("sort sort.stable", sort_rows);
}

}  // namespace ferrite
