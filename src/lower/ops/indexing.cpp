// Gathers and scatters.
#include <algorithm>

#include "lower/atomic_sums.h"
#include "lower/keys.h"
#include "lower/registry.h"
#include "lower/sums_by_id.h"
#include "lower/views.h"
#include "support/text.h"
#include "sym/bounds.h"

namespace ferrite {
namespace {

// Where in `self` a point of the iteration space reads or writes.
using Locator = std::function<Shape(Point&)>;

Tensor at_least_1d(const Tensor& x) { return x.rank() == 0 ? unsqueezed(x, {0}) : x; }

// No kernel would run to check the indices.
void decline_empty_slices(const Expr& indices, const Shape& sizes) {
  if (indices != 0 && product(sizes) == 0) throw Unsupported("it indexes empty slices");
}

void require_index_fits(Builder& b, const Tensor& x, std::string_view name, int except = -1) {
  const Shape index = at_least_1d(b.tensor("index")).sizes;
  if (product(index) == 0) return;
  if (index.size() != x.sizes.size()) throw Unsupported("`index` has the wrong rank");
  for (int dim = 0; dim < x.rank(); ++dim) {
    if (dim == except) continue;
    b.require({cat("dimension ", dim, " of `index`, which must fit in `", name, "`,"), index[dim],
               0, x.sizes[dim]});
  }
}

// A negative index counts from the end.
Expr from_either_end(Point& p, Scalar index, const Expr& size) {
  const Scalar given = index.to(DType::I64);
  return p.checked(where(given < 0, given + p.value_of(size), given), size);
}

// PyTorch's advanced indexing: index tensors broadcast together, and their dimensions take the
// place of those they index if these are adjacent, else come first.
class AdvancedIndex {
 public:
  AdvancedIndex(const Builder& b, Tensor x) : x_(std::move(x)) {
    const Argument::List& arguments = b.list("indices");
    for (int dim = 0; dim < arguments.size(); ++dim) {
      if (arguments[dim].is_none()) continue;
      const Tensor index = b.tensor(arguments[dim]);
      if (index.dtype != DType::I64 && index.dtype != DType::I32) {
        throw Unsupported("it indexes with a mask");
      }
      indexed_.push_back(dim);
      indices_.push_back(index);
      broadcast(index.sizes);
    }
    if (indexed_.empty()) throw Unsupported("it has no index");
    const bool adjacent = indexed_.back() - indexed_.front() + 1 == indexed_.size();
    position_ = adjacent ? indexed_.front() : 0;
  }

  Shape sizes() const {
    Shape sizes = squeezed(x_, indexed_).sizes;
    sizes.insert(sizes.begin() + position_, common_.begin(), common_.end());
    return sizes;
  }

  // The dimension, and its index, if only one is indexed.
  std::optional<std::pair<int, Tensor>> only_index() const {
    if (indexed_.size() > 1) return std::nullopt;
    return std::pair(indexed_[0], indices_[0]);
  }

  Shape operator()(Point& p) const {
    Shape index = p.index();
    const auto first = index.begin() + position_;
    const Shape shared(first, first + std::ssize(common_));
    index.erase(first, first + std::ssize(common_));
    for (size_t i = 0; i < indexed_.size(); ++i) {
      const Scalar given = p.moved_to(shared, common_)(indices_[i]);
      index.insert(index.begin() + indexed_[i], from_either_end(p, given, x_.sizes[indexed_[i]]));
    }
    return index;
  }

 private:
  void broadcast(const Shape& sizes) {
    if (sizes.size() > common_.size()) {
      common_.insert(common_.begin(), sizes.size() - common_.size(), 1);
    }
    auto common = common_.end() - std::ssize(sizes);
    for (const Expr& size : sizes) {
      if (size != 1 && !is_at_most(2, *common)) *common = size;
      ++common;
    }
  }

  Tensor x_;
  Dims indexed_;
  std::vector<Tensor> indices_;
  Shape common_;
  int position_ = 0;
};

// `index` has an element for each point (gather), or for each coordinate along `dim` (select).
Locator along_dim(Builder& b, const Tensor& x, bool per_point) {
  const int dim = b.dim("dim", x.rank());
  const Tensor index = at_least_1d(b.tensor("index"));
  if (per_point) {
    require_index_fits(b, x, "self", dim);
  } else {
    if (index.rank() > 1) throw Unsupported("`index` is not a vector");
    if (b.tensor("self").rank() == 0 && !b.has("source"))
      b.require_shape("index", index.sizes, {1});
    decline_empty_slices(index.elements(), squeezed(x, {dim}).sizes);
  }
  return [=](Point& p) {
    Shape own = p.index().empty() ? Shape{0} : p.index();
    own[dim] = p.checked(p.at(index, per_point ? own : Shape{own[dim]}), x.sizes[dim]);
    return own;
  };
}

Lowering gather_along_dim(bool per_point) {
  return [per_point](Builder& b) {
    const Tensor x = at_least_1d(b.tensor("self"));
    const Locator locate = along_dim(b, x, per_point);
    const int dim = b.dim("dim", x.rank());
    const Expr& size = x.sizes[dim];
    // Among a few, a selection loads whole packs, and computes each candidate in its own way.
    constexpr int64_t kMostCandidates = 4;
    const bool selects = per_point && size.is_constant() && size.constant() > 1 &&
                         size.constant() <= kMostCandidates;
    b.define([&](Point& p) {
      Shape index = locate(p);
      if (!selects) return p.at(x, index);
      const Scalar place = p.value_of(index[dim]);
      Scalar value;
      for (int candidate = 0; candidate < size.constant(); ++candidate) {
        index[dim] = candidate;
        value =
            candidate == 0 ? p.at(x, index) : where(equal(place, candidate), p.at(x, index), value);
      }
      return value;
    });
  };
}

void advanced_gather(Builder& b) {
  const Tensor x = b.tensor("self");
  const AdvancedIndex locate(b, x);
  b.define([&](Point& p) { return p.at(x, locate(p)); });
}

// Each point of `sizes` writes or adds a value, in `self` if the node mutates it, else in a copy.
void scatter_into_self(Builder& b, const Shape& sizes, const Locator& locate, const Formula& value,
                       bool accumulates) {
  const Tensor x = b.tensor("self");
  if (accumulates && x.dtype == DType::Bool) throw Unsupported("it accumulates booleans");
  const bool order_shows = !accumulates || is_float(x.dtype);
  if (order_shows && b.options().deterministic && !b.device().is_host()) {
    throw Unsupported("the order of its writes would not be deterministic");
  }
  TensorType type = b.result_type();
  if (accumulates) type.dtype = computed(type.dtype);
  const bool is_in_place = !b.node().mutated.empty();
  if (is_in_place && type.dtype != x.dtype) throw Unsupported("it accumulates in a half type");
  const AtomicSums sums{type.dtype, at_least_1d(x).sizes, sizes,
                        [&](Point& p) { return Addition{locate(p), value(p)}; }};
  if (accumulates && !is_in_place && sums.are_contended(b)) {
    const Tensor added = x.rank() == 0 ? squeezed(sums.sum(b), {0}) : sums.sum(b);
    b.define([&](Point& p) { return p(x) + p(added); });
    return;
  }
  const Tensor target = is_in_place ? x : b.initial(type, [&](Point& p) { return p(x); });
  const Node* const start = b.producer("self");
  const bool starts_as_zeros =
      start != nullptr && start->op.starts_with("aten.") &&
      (start->short_name() == "zeros" || start->short_name() == "new_zeros" ||
       start->short_name() == "zeros_like");
  Step* const step = b.scatter(sizes, [&](Point& p) {
    const Shape index = locate(p);
    if (accumulates && starts_as_zeros) {
      p.accumulate_on_zeros(at_least_1d(target), index, value(p));
    } else if (accumulates) {
      p.accumulate(at_least_1d(target), index, value(p));
    } else {
      p.store(at_least_1d(target), index, value(p));
    }
  });
  if (step != nullptr) step->mutates = is_in_place;
  if (type.dtype == x.dtype) {
    b.set_result(0, target);
  } else {
    b.define([&](Point& p) { return p(target); });
  }
}

using SliceTerm = decltype(SumsById::term);

// The index with one coordinate spread over several dimensions of these sizes.
Shape with_split(Shape index, int dim, const Shape& sizes) {
  const Shape parts = delinearize(index[dim], sizes);
  index.insert(index.erase(index.begin() + dim), parts.begin(), parts.end());
  return index;
}

// Adds whole slices to `self` by gathering them, if that is the faster way. The dimensions from
// `dim` on that have the sizes `ids` are taken as one, and `id_of` gives the coordinate along it
// that a token's slice is added at.
bool add_by_gathering(Builder& b, int dim, const Shape& ids, const Expr& tokens,
                      const std::function<Expr(Point&, const Expr&)>& id_of,
                      const SliceTerm& term) {
  const Tensor x = b.tensor("self");
  if (!b.node().mutated.empty() || x.rank() <= ids.size() || b.options().deterministic)
    return false;
  const auto joined = [&](Shape all, const Expr& one) {
    all.insert(all.erase(all.begin() + dim, all.begin() + dim + std::ssize(ids)), one);
    return all;
  };
  const auto token = [&](Point& p, const Expr& position) {
    return SumsById::Token{id_of(p, position), p.constant(DType::Bool, 1)};
  };
  const SumsById sums{joined(x.sizes, product(ids)), dim, tokens, x.dtype, token, term};
  Tensor added;
  if (!sums.is_worth_gathering(b) || b.attempt([&] { added = sums.gather(b); })) return false;
  b.define([&](Point& p) {
    const Expr id = linearize(std::span(p.index()).subspan(dim, ids.size()), ids);
    return p(x) + p.at(added, joined(p.index(), id));
  });
  return true;
}

// The index is often expanded along the dimensions after `dim`, as for the gradient of a gather of
// rows. Those before it, if it varies along them, then number more ids and more tokens.
bool scatter_add_by_gathering(Builder& b, const Tensor& x) {
  const Tensor index = b.tensor("index"), source = b.tensor("src");
  const int dim = b.dim("dim", x.rank());
  if (index.rank() != x.rank() || source.dtype != x.dtype ||
      squeezed(index, {dim}).sizes != squeezed(x, {dim}).sizes)
    return false;
  const auto is_expanded = [&](int other) {
    return index.strides[other] == 0 || x.sizes[other] == 1;
  };
  if (!std::ranges::all_of(dims_between(dim + 1, x.rank()), is_expanded)) return false;
  const int first = std::ranges::all_of(dims_between(0, dim), is_expanded) ? dim : 0;
  const Shape tokens(index.sizes.begin() + first, index.sizes.begin() + dim + 1);
  const Shape ids(x.sizes.begin() + first, x.sizes.begin() + dim + 1);
  const auto id_of = [&](Point& p, const Expr& token) {
    Shape place = delinearize(token, tokens), at(x.rank());
    std::ranges::copy(place, at.begin() + first);
    place.back() = p.checked(p.at(index, at), x.sizes[dim]);
    return linearize(place, ids);
  };
  const auto term = [&](Point& p, const Shape& at, Scalar mask) {
    return p.at(source, with_split(at, first, tokens), mask);
  };
  return add_by_gathering(b, first, ids, product(tokens), id_of, term);
}

// With a few indices along `dim`, each element can test them all. The result is then a map, which
// fuses and takes no atomics: the gradient of a `max` or a `gather` need never be stored.
bool scatter_by_testing(Builder& b, const Tensor& x, const Formula& value, bool accumulates) {
  constexpr int64_t kMostTests = 4;
  const Tensor index = b.tensor("index");
  const int dim = b.dim("dim", x.rank());
  if (!b.node().mutated.empty() || index.rank() != x.rank() || b.result_type().rank() == 0 ||
      x.elements() == 0 || squeezed(index, {dim}).sizes != squeezed(x, {dim}).sizes) {
    return false;
  }
  const Expr& count = index.sizes[dim];
  if (!count.is_constant() || count.constant() > kMostTests) return false;
  b.define([&](Point& p) {
    Scalar result = p(x);
    for (int64_t i = 0; i < count.constant(); ++i) {
      Point source = p.moved_to(p.with(dim, i));
      const Expr place = p.checked(p.at(index, source.index()), x.sizes[dim]);
      const Scalar given = value(source).to(x.dtype);
      result = where(equal(p.value_of(p[dim]), p.value_of(place)),
                     accumulates ? result + given : given, result);
    }
    return result;
  });
  return true;
}

Lowering scatter(bool accumulates) {
  return [accumulates](Builder& b) {
    const Tensor x = at_least_1d(b.tensor("self"));
    if (b.has("src")) require_index_fits(b, at_least_1d(b.tensor("src")), "src");
    const auto value = [&](Point& p) {
      if (!b.has("src")) return p.fitting("value", x.dtype);
      return p.at(b.tensor("src"), p.index());
    };
    if (scatter_by_testing(b, x, value, accumulates)) return;
    const Locator locate = along_dim(b, x, true);
    if (accumulates && scatter_add_by_gathering(b, x)) return;
    scatter_into_self(b, at_least_1d(b.tensor("index")).sizes, locate, value, accumulates);
  };
}

Tensor source_of_slices(Builder& b) {
  const Tensor x = at_least_1d(b.tensor("self"));
  Tensor source = at_least_1d(b.tensor("source"));
  if (source.dtype != x.dtype) throw Unsupported("`source` has another type than `self`");
  Shape expected = x.sizes;
  expected[b.dim("dim", x.rank())] = b.tensor("index").elements();
  b.require_shape("source", source.sizes, expected);
  return source;
}

Lowering scatter_slices(bool accumulates) {
  return [accumulates](Builder& b) {
    const Tensor x = at_least_1d(b.tensor("self"));
    const Tensor source = source_of_slices(b);
    const int dim = b.dim("dim", x.rank());
    const Locator locate = along_dim(b, x, false);
    const auto term = [&](Point& p, const Shape& index, Scalar mask) {
      const Scalar value = p.at(source, index, mask);
      return b.has("alpha") ? value * p("alpha", x.dtype) : value;
    };
    const auto id_of = [&](Point& p, const Expr& token) {
      return p.checked(p.at(at_least_1d(b.tensor("index")), {token}), x.sizes[dim]);
    };
    if (accumulates && add_by_gathering(b, dim, {x.sizes[dim]}, source.sizes[dim], id_of, term))
      return;
    const auto value = [&](Point& p) { return term(p, p.index(), {}); };
    scatter_into_self(b, source.sizes, locate, value, accumulates);
  };
}

// The maximum or minimum of what lands on each element, as the greatest of integer keys.
void scatter_extremes(Builder& b, const Shape& sizes, const Locator& locate, const Tensor& source) {
  const Tensor x = b.tensor("self");
  const bool is_least = b.text("reduce") == "amin";
  if (!is_least && b.text("reduce") != "amax") throw Unsupported("it takes no maximum or minimum");
  if (x.dtype == DType::Bool || source.dtype != x.dtype)
    throw Unsupported("it takes numbers of one type");
  const auto key = [&](Scalar value) { return key_of_extreme(value, is_least); };
  // The least key marks a float that nothing has landed on. Any key may be an integer's.
  const bool marks = !b.flag("include_self") && is_float(x.dtype);
  TensorType type = b.result_type();
  type.dtype = key_type(x.dtype);
  const auto least = [&](Point& p) { return lowest_like(p.constant(type.dtype, 0)); };
  const Tensor keys = b.initial(type, [&](Point& p) { return marks ? least(p) : key(p(x)); });
  if (!b.flag("include_self") && !marks)
    b.scatter(sizes, [&](Point& p) { p.store(at_least_1d(keys), locate(p), least(p)); });
  b.scatter(sizes, [&](Point& p) {
    p.keep_greater(at_least_1d(keys), locate(p), key(p.at(source, p.index())));
  });
  b.define([&](Point& p) {
    const Scalar extreme = number_of(is_least ? ~p(keys) : p(keys), x.dtype);
    return marks ? where(equal(p(keys), least(p)), p(x), extreme) : extreme;
  });
}

void scatter_reduce(Builder& b) {
  const Tensor source = at_least_1d(b.tensor("src"));
  require_index_fits(b, source, "src");
  const Locator locate = along_dim(b, at_least_1d(b.tensor("self")), true);
  scatter_extremes(b, at_least_1d(b.tensor("index")).sizes, locate, source);
}

void index_reduce(Builder& b) {
  const Tensor source = source_of_slices(b);
  scatter_extremes(b, source.sizes, along_dim(b, at_least_1d(b.tensor("self")), false), source);
}

// x[mask] = number is a selection. Returns false for any other form.
bool put_through_mask(Builder& b, const Tensor& x, const Tensor& values) {
  const Argument::List& indices = b.list("indices");
  const auto is_given = [](const Argument& index) { return !index.is_none(); };
  if (std::count_if(indices.begin(), indices.end(), is_given) != 1) return false;
  const auto given = std::find_if(indices.begin(), indices.end(), is_given);
  const Tensor mask = b.tensor(*given);
  if (mask.dtype != DType::Bool || values.elements() != 1) return false;
  const int trailing = x.rank() - static_cast<int>(given - indices.begin()) - mask.rank();
  if (trailing < 0) throw Unsupported("the mask has too many dimensions");
  const auto masked = x.sizes.begin() + (given - indices.begin());
  b.require_shape("mask", mask.sizes, {masked, masked + mask.rank()});
  const Tensor aligned = unsqueezed(mask, dims_between(mask.rank(), mask.rank() + trailing));
  b.define([&](Point& p) {
    const Scalar value = p(squeezed(values, dims_between(0, values.rank()))).to(x.dtype);
    return where(p(aligned), b.flag("accumulate") ? p(x) + value : value, p(x));
  });
  return true;
}

// The gradient of x[ids].
bool put_by_gathering(Builder& b, const AdvancedIndex& locate, const Tensor& values) {
  const std::optional<std::pair<int, Tensor>> only = locate.only_index();
  const Tensor x = b.tensor("self");
  if (!only || values.sizes != locate.sizes() || values.dtype != x.dtype ||
      values.device != x.device)
    return false;
  const int dim = only->first;
  const Tensor& ids = only->second;
  const auto id_of = [&](Point& p, const Expr& token) {
    return from_either_end(p, p.at(ids, delinearize(token, ids.sizes)), x.sizes[dim]);
  };
  const auto term = [&](Point& p, const Shape& index, Scalar mask) {
    return p.at(values, with_split(index, dim, ids.sizes), mask);
  };
  return add_by_gathering(b, dim, {x.sizes[dim]}, ids.elements(), id_of, term);
}

void index_put(Builder& b) {
  const Tensor x = b.tensor("self");
  const Tensor values = b.tensor("values");
  if (b.node().mutated.empty() && put_through_mask(b, x, values)) return;
  const AdvancedIndex locate(b, x);
  b.require_broadcast(values, locate.sizes());  // even if there is nothing to write
  if (b.flag("accumulate") && put_by_gathering(b, locate, values)) return;
  scatter_into_self(
      b, locate.sizes(), locate, [&](Point& p) { return p(values); }, b.flag("accumulate"));
}

}  // namespace

void add_indexing(Registry& r) {
  r.add("gather", gather_along_dim(true));
  r.add("index_select", gather_along_dim(false));
  r.add("index.Tensor _unsafe_index.Tensor", advanced_gather);
  r.add("scatter.src scatter.value scatter_.src scatter_.value", scatter(false));
  r.add("scatter_add scatter_add_", scatter(true));
  r.add_discontinuous("scatter_reduce.two", scatter_reduce);
  r.add_discontinuous("index_reduce", index_reduce);
  r.add("index_copy index_copy_", scatter_slices(false));
  r.add("index_add index_add_", scatter_slices(true));
  r.add("index_put index_put_ _unsafe_index_put", index_put);
}

}  // namespace ferrite
