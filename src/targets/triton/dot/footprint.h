#pragma once

#include "targets/triton/description.h"
#include "targets/triton/dot/products.h"

namespace ferrite::triton {

// The bytes that a tiling takes of each of a MatrixUnit's memories, and of an NPU's unified buffer.
struct DotFootprint {
  int64_t staging = 0, operand = 0, accumulator = 0, vector = 0;
  // What the last may come to. Beside a cube core, the vector cores' tiles are not double-buffered.
  int64_t most_vector = 0;
};

// Whether a sum takes its right factor from an inner product. An NPU's cube unit holds the two in
// different layouts.
inline bool reuses_tile(const TileProduct& sum, const Description& description) {
  return sum.transpose_of >= 0 && description.dialect == Family::Stock;
}

DotFootprint footprint_of(const LoopNest& nest, const Products& products, const Tiling& tiling,
                          const Description& description);

}  // namespace ferrite::triton
