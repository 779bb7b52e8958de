#include "lower/views.h"

#include <algorithm>

namespace ferrite {

Dims dims_between(int first, int last) {
  Dims dims;
  for (int dim = first; dim < last; ++dim) dims.push_back(dim);
  return dims;
}

Dims other_dims(const Dims& dims, int rank) {
  Dims others = dims_between(0, rank);
  std::erase_if(others, [&](int dim) { return std::binary_search(dims.begin(), dims.end(), dim); });
  return others;
}

Expr elements_along(const Shape& sizes, const Dims& dims) {
  Expr elements = 1;
  for (const int dim : dims) elements = elements * sizes[dim];
  return elements;
}

Tensor squeezed(Tensor tensor, const Dims& dims) {
  for (auto dim = dims.rbegin(); dim != dims.rend(); ++dim) {
    tensor.sizes.erase(tensor.sizes.begin() + *dim);
    tensor.strides.erase(tensor.strides.begin() + *dim);
  }
  return tensor;
}

Tensor unsqueezed(Tensor tensor, const Dims& dims) {
  for (const int dim : dims) {
    tensor.sizes.insert(tensor.sizes.begin() + dim, 1);
    tensor.strides.insert(tensor.strides.begin() + dim, 0);
  }
  return tensor;
}

Tensor unflattened(Tensor tensor, int dim, const Expr& outer) {
  const Expr inner = floor_div(tensor.sizes[dim], outer);
  tensor.sizes[dim] = inner;
  tensor.sizes.insert(tensor.sizes.begin() + dim, outer);
  tensor.strides.insert(tensor.strides.begin() + dim, tensor.strides[dim] * inner);
  return tensor;
}

Tensor narrowed(Tensor tensor, int dim, const Expr& start, const Expr& length) {
  tensor.offset = tensor.offset + start * tensor.strides[dim];
  tensor.sizes[dim] = length;
  return tensor;
}

}  // namespace ferrite
