// topk, sort and order statistics of rows that fit a block.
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
constexpr int64_t kLongestSortedRow = 8192;  // whose keys fit a block's shared memory
// CUDA sorts up to this many with a network of this width, unless it is asked to be stable.
constexpr int64_t kNetworkWidth = 32;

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

  // It is in the order of the values, and the same for both zeros.
  Scalar key(Scalar value) const {
    if (is_float(value.dtype())) value = where(equal(value, 0), 0, value);
    return nan_has_sign ? key_of_bits(value) : key_of(value);
  }

  // It rises along the sorted row.
  Scalar sort_key(Scalar value) const { return descends ? ~key(value) : key(value); }

  bool fit_a_block() const {
    const Expr& length = x.sizes[dim];
    return length.is_constant() && length.constant() <= kLongestSortedRow &&
           key_type(x.dtype) == DType::I32;
  }

  Tensor x;
  int dim;
  bool descends;
  bool nan_has_sign = false;  // as in a radix sort
};

// Packs an element into one integer, which is greater the sooner it is taken. No two are equal.
class Priority {
 public:
  // topk takes +0 before -0. For a sort they tie, and the lowest bit keeps the sign.
  enum class Zeros : uint8_t { Differ, Tie };

  Priority(const Rows& rows, Zeros zeros)
      : rows_(rows), sign_bits_(zeros == Zeros::Tie && is_float(rows.x.dtype) ? 1 : 0) {
    // The low bits of a widened half say nothing, and may hold the position.
    const DType dtype = rows.x.dtype;
    const int spare = dtype == DType::BF16 ? 16 : dtype == DType::F16 ? 13 : 0;
    const Expr& length = rows.x.sizes[rows.dim];
    is_narrow_ = spare > 0 && length.is_constant() &&
                 length.constant() <= int64_t{1} << (spare - sign_bits_);
    positions_ = is_narrow_ ? (1 << spare) - 1 : std::numeric_limits<uint32_t>::max();
  }

  DType type() const { return is_narrow_ ? DType::I32 : DType::I64; }

  // Of the element at the point.
  Scalar operator()(Point& p) const {
    const Scalar value = p(rows_.x);
    Scalar key = sign_bits_ > 0 ? rows_.key(value) : key_of(value);
    if (!rows_.descends) key = ~key;
    const Scalar high = is_narrow_ ? key : key.to(DType::I64) << 32;
    Scalar low = p.value_of(p[rows_.dim] * (1 << sign_bits_), type());
    if (sign_bits_ > 0) low = low | equal(key_of_bits(value), -1).to(type());
    return (high | high.like(positions_)) ^ low;
  }

  Scalar position(Scalar word) const {
    return sign_bits_ > 0 ? low_bits(word) >> sign_bits_ : low_bits(word);
  }
  Scalar rank_key(Scalar word) const { return word | word.like(positions_); }

  Scalar value(Scalar word) const {
    const Scalar key = is_narrow_ ? word : (word >> 32).to(DType::I32);
    const Scalar number = number_of(rows_.descends ? key : ~key, rows_.x.dtype);
    if (!is_float(rows_.x.dtype)) return number;
    Scalar bits = number.reinterpreted(DType::I32);
    if (is_narrow_) bits = bits & bits.like(-positions_ - 1);
    if (sign_bits_ > 0) bits = bits | (low_bits(word) << 31);
    return bits.reinterpreted(DType::F32);
  }

  // Sets the operator's two results from their priorities.
  void define_results(Builder& b, const Tensor& words) const {
    b.define(0, [&](Point& p) { return value(p(words)); });
    b.define(1, [&](Point& p) { return position(p(words)); });
  }

 private:
  Scalar low_bits(Scalar word) const { return (~word & word.like(positions_)).to(DType::I32); }

  const Rows& rows_;
  int sign_bits_;
  bool is_narrow_;
  double positions_;  // the mask of their bits
};

// Gives the first `count` of each sorted row as the operator's results.
void sort_in_block(Builder& b, const Rows& rows, Priority::Zeros zeros, const Expr& count) {
  const Priority priority(rows, zeros);
  const Tensor sorted = b.allocate(priority.type(), rows.with_length(count));
  b.loop(rows.x.sizes, {rows.dim}, [&](Point& p) {
    p.store(sorted, p.index(), add_scan(p, Reducer::Sorted, priority(p)),
            p.nonnegative(count - 1 - p[rows.dim]));
  });
  priority.define_results(b, sorted);
}

// The `count` greatest priorities of each row, in falling order.
Tensor select_greatest(Builder& b, const Rows& rows, const Priority& priority, int64_t count) {
  Tensor chosen = b.allocate(priority.type(), rows.with_length(count));
  b.loop(rows.x.sizes, {rows.dim}, [&](Point& p) {
    const Scalar word = priority(p);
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
  if (!b.lowers_as_for_cuda()) throw Unsupported("PyTorch's partial sort is faster here");
  const Rows rows(b, b.flag("largest"));
  const int64_t count = b.integer("k");
  const Expr& length = rows.x.sizes[rows.dim];
  b.require({"the length of a row", length, count, std::numeric_limits<int32_t>::max()});
  // CUDA sorts so many results stably.
  if (count > kNetworkWidth && b.flag("sorted") && rows.fit_a_block())
    return sort_in_block(b, rows, Priority::Zeros::Differ, count);
  if (count < 1 || count > kMostSelected || nominal(length) > kLongestSelectedRow ||
      key_type(rows.x.dtype) != DType::I32) {
    throw Unsupported("it takes many, from long rows, or of a 64-bit type");
  }
  const Priority priority(rows, Priority::Zeros::Differ);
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
  priority.define_results(b, ordered);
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

// Whether another sort gave the rows as its indices, as when ranks are taken.
bool are_permutations(const Builder& b, const Rows& rows) {
  const Node* const source = b.producer("self");
  if (source == nullptr || !source->op.starts_with("aten.sort.") ||
      source->results[1] != b.node().operand("self"))
    return false;
  const auto* const dim = (*source)["dim"].as<Expr>();
  return dim != nullptr && dim->is_constant() &&
         wrapped_dim(dim->constant(), rows.x.rank()) == rows.dim;
}

// Each element says where it goes.
void sort_permutations(Builder& b, const Rows& rows) {
  const Expr& length = rows.x.sizes[rows.dim];
  const auto mirrored = [&](const Expr& place) {
    return rows.descends ? length - 1 - place : place;
  };
  const Tensor indices = b.allocate(b.result_type(1));
  b.scatter(rows.x.sizes, [&](Point& p) {
    const Expr place = mirrored(p.coordinate(p(rows.x), length));
    p.store(indices, p.with(rows.dim, place), p.value_of(p[rows.dim]));
  });
  b.define(0, [&](Point& p) { return p.value_of(mirrored(p[rows.dim])); });
  b.set_result(1, indices);
}

void sort_rows(Builder& b) {
  Rows rows(b, b.flag("descending"));
  if (are_permutations(b, rows)) return sort_permutations(b, rows);
  const Expr& length = rows.x.sizes[rows.dim];
  if (!length.is_constant()) throw Unsupported("its rows have a symbolic length");
  if (!b.flag("stable")) {
    if (!b.lowers_as_for_cuda()) throw Unsupported("it is not stable");
    if (length.constant() <= kNetworkWidth) return sort_by_network(b, rows, length.constant());
  }
  rows.nan_has_sign = b.device().type == "cuda";
  const auto in_block = [&] { sort_in_block(b, rows, Priority::Zeros::Tie, length); };
  if (rows.fit_a_block() && !b.attempt(in_block)) return;
  if (length.constant() > kLongestRankedRow) throw Unsupported("its rows are long");
  sort_by_rank(b, rows, length.constant());
}

// Among ties, CUDA's kernels give whichever position is written last. This gives a stable sort's.
void order_statistic(Builder& b) {
  const Rows rows(b, false);
  if (!rows.fit_a_block()) throw Unsupported("its rows are long, or of a 64-bit type");
  if (b.options().deterministic) throw Unsupported("PyTorch decides whether it is deterministic");
  const int64_t length = rows.x.sizes[rows.dim].constant();
  const bool is_median = !b.has("k");
  const int64_t place = is_median ? (length - 1) / 2 : b.integer("k") - 1;
  if (place < 0 || place >= length) throw Unsupported("`k` is out of range");
  const Priority priority(rows, Priority::Zeros::Tie);
  const Tensor chosen = b.allocate(priority.type(), rows.with_length(1));
  b.loop(rows.x.sizes, {rows.dim}, [&](Point& p) {
    const Scalar word = add_scan(p, Reducer::Sorted, priority(p));
    Scalar is_passed = p.nonnegative(p[rows.dim] - place);
    if (is_median && is_float(rows.x.dtype)) {  // any NaN is the median
      const Scalar has_nan = add_reduce(p, Reducer::Max, is_nan(p(rows.x)));
      is_passed = where(has_nan, is_nan(priority.value(word)), is_passed);
    }
    p.store(chosen, p.index(),
            add_reduce(p, Reducer::Max, where(is_passed, word, lowest_like(word))));
  });
  priority.define_results(b, b.flag("keepdim") ? chosen : squeezed(chosen, {rows.dim}));
}

}  // namespace

void add_sorting(Registry& r) {
  r.add_discontinuous("median.dim kthvalue", order_statistic);
  r.add_discontinuous("topk", top_k);
  r.add_discontinuous("sort sort.stable", sort_rows);
}

}  // namespace ferrite
