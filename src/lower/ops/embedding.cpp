// Embedding and its gradient.
#include "ir/layout.h"
#include "lower/registry.h"
#include "lower/table_gradient.h"
#include "lower/views.h"

namespace ferrite {
namespace {

void embedding(Builder& b) {
  const Tensor table = b.tensor("weight");
  const Tensor ids = unsqueezed(b.tensor("indices"), {b.tensor("indices").rank()});
  if (ids.elements() != 0 && b.result_type().elements() == 0) {
    throw Unsupported("it indexes empty rows");  // no kernel would run to check the ids
  }
  b.define(
      [&](Point& p) { return p.at(table, {p.checked(p(ids), table.sizes[0]), p.index().back()}); });
}

void embedding_backward(Builder& b) {
  const Tensor grad = b.tensor("grad_output");
  define_table_gradient(b, [&](Point& p, const Expr& position, const Expr& column, Scalar mask) {
    Shape index = delinearize(position, b.tensor("indices").sizes);
    index.push_back(column);
    return p.at(grad, index, mask);
  });
}

}  // namespace

void add_embedding(Registry& r) {
  r.add("embedding", embedding);
  r.add("embedding_dense_backward", embedding_backward);
}

}  // namespace ferrite
