// Sums and means of bags of embeddings, and their gradients.
#include "lower/reduce.h"
#include "lower/registry.h"
#include "lower/segments.h"
#include "lower/table_gradient.h"
#include "sym/bounds.h"

namespace ferrite {
namespace {

enum class BagMode : uint8_t { Sum, Mean };

BagMode bag_mode(const Builder& b) {
  const int64_t mode = b.integer("mode");
  if (mode != 0 && mode != 1) throw Unsupported("it takes maxima");
  return static_cast<BagMode>(mode);
}

// A matrix of ids is traced as a vector, with offsets that count in steps of its width.
std::optional<Expr> common_length(const Builder& b, const Expr& bags, const Expr& members) {
  const Node* const node = b.producer("offsets");
  if (node == nullptr || node->op != "aten.arange.start_step") return std::nullopt;
  const auto *start = (*node)["start"].as<Expr>(), *step = (*node)["step"].as<Expr>();
  if (start == nullptr || step == nullptr || *start != 0 || *step * bags != members) return {};
  return *step;
}

Segments bags_of(Builder& b, const Expr& bags) {
  const Tensor ids = b.tensor("indices"), offsets = b.tensor("offsets");
  if (ids.rank() != 1 || offsets.rank() != 1 || ids.dtype != offsets.dtype)
    throw Unsupported("it takes vectors of ids and offsets of one type");
  if (!is_at_most(1, bags) || !is_at_most(1, ids.sizes[0])) throw Unsupported("it may be empty");
  return {b, offsets, bags, ids.sizes[0], common_length(b, bags, ids.sizes[0])};
}

// Whether the member with this id is no padding.
Scalar is_counted(const Builder& b, Point& p, Scalar id) {
  const Expr padding = b.size("padding_idx");
  return padding == -1 ? p.constant(DType::Bool, 1)
                       : differ(id.to(DType::I64), p.value_of(padding));
}

Scalar weighted(const Builder& b, Point& p, Scalar value, const Expr& member, Scalar mask) {
  if (!b.has("per_sample_weights")) return value;
  return value * p.at(b.tensor("per_sample_weights"), {member}, mask).to(value.dtype());
}

void embedding_bag(Builder& b) {
  const BagMode mode = bag_mode(b);
  const Tensor table = b.tensor("weight"), ids = b.tensor("indices");
  const Expr count = b.result_type().sizes[0], width = b.result_type().sizes[1];
  if (!is_float(table.dtype) || width == 0) throw Unsupported("its table has no floats");
  if (b.device().type != "cuda" && b.flag("include_last_offset"))
    throw Unsupported("only CUDA ignores the last offset");
  if (b.has("per_sample_weights")) {
    const Tensor weights = b.tensor("per_sample_weights");
    if (mode != BagMode::Sum || weights.dtype != table.dtype) throw Unsupported("it cannot weigh");
    b.require_shape("per_sample_weights", weights.sizes, ids.sizes);
  }
  const Segments bags = bags_of(b, count);
  if (b.device().is_host() && !common_length(b, count, ids.sizes[0]) &&
      !b.options().enabled.contains(b.node().short_name())) {
    throw Unsupported("PyTorch's kernel is faster here for bags of unequal lengths");
  }
  // The CPU's kernel insists on a first offset of 0, where CUDA's ignores it.
  if (b.device().type != "cuda")
    require_zero(b, [&](Point& p) { return p.at(b.tensor("offsets"), {0}); });
  const auto row = [&](Point& p, const Expr& member, const Expr& column, Scalar mask) {
    const Scalar id = p.at(ids, {member}, mask);
    const Scalar value = p.at(table, {p.checked(id, table.sizes[0], mask), column}, mask);
    return where(is_counted(b, p, id), weighted(b, p, value, member, mask), 0);
  };
  const auto one = [&](Point& p, const Expr& member, const Expr& /*column*/, Scalar mask) {
    return is_counted(b, p, p.at(ids, {member}, mask)).to(DType::I32);
  };
  const Tensor sums = bags.reduced(Reducer::Sum, table.dtype, width, row);
  const Tensor sizes =
      b.size("padding_idx") == -1
          ? b.map(DType::I64, {count, 1}, [&](Point& p) { return bags.length_of(p, p[0]); })
          : bags.reduced(Reducer::Sum, DType::I32, 1, one);
  b.define(0, [&](Point& p) {
    if (mode == BagMode::Sum) return p(sums);
    return p(sums) / maximum(p(sizes), p(sizes).like(1)).to(sums.dtype);
  });
  b.define(1, [&](Point& p) { return bags.segment_of(p, p[0]); });
  b.define(2, [&](Point& p) {
    const Scalar exists = p.nonnegative(count - 1 - p[0]);
    return where(exists, p.at(sizes, {p[0], 0}, exists), 0);
  });
  b.define(3, [&](Point& p) { return p.constant(DType::I64, 0); });
}

// The bag of each member. The CPU's forward may have left that out.
Tensor bags_by_member(Builder& b) {
  const Tensor ids = b.tensor("indices"), grad = b.tensor("grad");
  if (grad.rank() != 2 || grad.elements() == 0) throw Unsupported("it has no rows");
  const Segments bags = bags_of(b, grad.sizes[0]);
  if (b.tensor("offset2bag").sizes == ids.sizes) return b.tensor("offset2bag");
  Tensor found = b.allocate(DType::I64, ids.sizes);
  b.loop(ids.sizes, {}, [&](Point& p) { p.store(found, {p[0]}, bags.segment_of(p, p[0])); });
  return found;
}

void embedding_bag_backward(Builder& b) {
  if (b.flag("sparse") || b.flag("scale_grad_by_freq")) throw Unsupported("it is sparse or scaled");
  const Tensor bags = bags_by_member(b), grad = b.tensor("grad");
  Tensor shares = grad;
  if (bag_mode(b) == BagMode::Mean) {
    shares = b.map(computed(grad.dtype), grad.sizes, [&](Point& p) {
      const Scalar size = p.at(b.tensor("bag_size"), {p[0]});
      return p(grad) / maximum(size, size.like(1)).to(grad.dtype);
    });
  }
  define_table_gradient(b, [&](Point& p, const Expr& member, const Expr& column, Scalar mask) {
    const Expr bag = p.checked(p.at(bags, {member}, mask), grad.sizes[0], mask);
    return weighted(b, p, p.at(shares, {bag, column}, mask), member, mask);
  });
}

void bag_weights_backward(Builder& b) {
  if (bag_mode(b) != BagMode::Sum) throw Unsupported("only sums have weights");
  const Tensor bags = bags_by_member(b), grad = b.tensor("grad");
  const Tensor table = b.tensor("weight"), ids = b.tensor("indices");
  const auto term = [&](Point& p) {
    const Expr bag = p.coordinate(p.at(bags, {p[0]}), grad.sizes[0]);
    const Expr id = p.checked(p.at(ids, {p[0]}), table.sizes[0]);
    return p.at(grad, {bag, p[1]}) * p.at(table, {id, p[1]});
  };
  const Tensor dots =
      squeezed(reduce(b, Reducer::Sum, grad.dtype, {ids.sizes[0], grad.sizes[1]}, {1}, term), {1});
  b.define([&](Point& p) { return where(is_counted(b, p, p(ids)), p(dots), 0); });
}

}  // namespace

void add_embedding_bag(Registry& r) {
  r.add("_embedding_bag _embedding_bag_forward_only", embedding_bag);
  r.add("_embedding_bag_backward", embedding_bag_backward);
  r.add("_embedding_bag_per_sample_weights_backward", bag_weights_backward);
}

}  // namespace ferrite
