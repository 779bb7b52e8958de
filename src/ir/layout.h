#pragma once

#include "ir/graph.h"

// Facts about strided layouts.
namespace ferrite {

Shape contiguous_strides(const Shape& sizes);

// The channels-last strides of an image whose sizes are [batch, channels, height, width].
Shape channels_last_strides(const Shape& sizes);
bool is_channels_last(const TensorType& image);

// The dimensions of size other than 1, outermost in memory first.
DimOrder memory_order(const TensorType& type);

// The type made dense, with the listed dimensions outermost first, and any others outside those.
TensorType dense_in_order(TensorType type, const DimOrder& order);

// Whether the elements provably fill their span of memory, each at a place of its own.
bool is_dense(const TensorType& type);

// The same sizes, and the same strides wherever they matter. Offsets may differ.
bool same_layout(const TensorType& a, const TensorType& b);

Expr offset_of(const TensorType& type, std::span<const Expr> index);

// The index of the element at this offset in a dense layout.
std::vector<Expr> index_at(const TensorType& dense, const Expr& offset);

// The buffer's coordinates for an element of the view. They are found for an index that is in
// range and only then moved to `index`, which under a mask may not be: that would leave divisions.
Shape coordinates_in(const TensorType& buffer, const TensorType& view, const Shape& index);

}  // namespace ferrite
