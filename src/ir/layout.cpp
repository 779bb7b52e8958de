#include "ir/layout.h"

#include <algorithm>

#include "sym/substitute.h"

namespace ferrite {

Shape contiguous_strides(const Shape& sizes) {
  Shape strides(sizes.size());
  Expr stride = 1;
  for (size_t i = sizes.size(); i-- > 0;) {
    strides[i] = stride;
    stride = stride * sizes[i];
  }
  return strides;
}

Shape channels_last_strides(const Shape& sizes) {
  return {sizes[1] * sizes[2] * sizes[3], 1, sizes[1] * sizes[3], sizes[1]};
}

bool is_channels_last(const TensorType& image) {
  return same_layout(image, {.sizes = image.sizes, .strides = channels_last_strides(image.sizes)});
}

DimOrder memory_order(const TensorType& type) {
  std::vector<int> order;
  for (int dim = 0; dim < type.rank(); ++dim) {
    if (type.sizes[dim] != 1) order.push_back(dim);
  }
  std::stable_sort(order.begin(), order.end(), [&](int a, int b) {
    return nominal(type.strides[a]) > nominal(type.strides[b]);
  });
  return order;
}

TensorType dense_in_order(TensorType type, const DimOrder& order) {
  Expr stride = 1;
  const auto place = [&](int dim) {
    type.strides[dim] = stride;
    stride = stride * type.sizes[dim];
  };
  std::for_each(order.rbegin(), order.rend(), place);
  for (int dim = type.rank(); dim-- > 0;) {
    if (type.sizes[dim] != 1 && std::ranges::count(order, dim) == 0) place(dim);
  }
  type.offset = 0;
  return type;
}

bool is_dense(const TensorType& type) {
  const std::vector<int> order = memory_order(type);
  Expr stride = 1;
  for (auto dim = order.rbegin(); dim != order.rend(); ++dim) {
    if (type.strides[*dim] != stride) return false;
    stride = stride * type.sizes[*dim];
  }
  return true;
}

bool same_layout(const TensorType& a, const TensorType& b) {
  if (a.sizes != b.sizes) return false;
  for (int dim = 0; dim < a.rank(); ++dim) {
    if (a.sizes[dim] != 1 && a.strides[dim] != b.strides[dim]) return false;
  }
  return true;
}

Expr offset_of(const TensorType& type, std::span<const Expr> index) {
  Expr offset = type.offset;
  for (int dim = 0; dim < type.rank(); ++dim) {
    if (type.sizes[dim] != 1) offset = offset + index[dim] * type.strides[dim];
  }
  return recombine(offset);
}

std::vector<Expr> index_at(const TensorType& dense, const Expr& offset) {
  const std::vector<int> order = memory_order(dense);
  Shape extents;
  for (const int dim : order) extents.push_back(dense.sizes[dim]);
  const std::vector<Expr> coordinates = delinearize(offset, extents);
  std::vector<Expr> index(dense.rank());
  for (size_t i = 0; i < order.size(); ++i) index[order[i]] = coordinates[i];
  return index;
}

Shape coordinates_in(const TensorType& buffer, const TensorType& view, const Shape& index) {
  if (view.offset == 0 && same_layout(buffer, view)) return index;
  Shape coordinates = index_at(buffer, offset_of(view, make_axes(view.sizes)));
  Substitution move([&](const AtomNode& leaf) -> std::optional<Expr> {
    if (leaf.kind == AtomKind::Axis) return index[leaf.id];
    return std::nullopt;
  });
  for (Expr& coordinate : coordinates) coordinate = move(coordinate);
  return coordinates;
}

}  // namespace ferrite
