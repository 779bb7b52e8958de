#pragma once

#include "targets/cuda/matmul/gemm_text.h"

// The tile scheduler. Tiles are numbered through the whole nest, and dealt out among the clusters
// in turn. Each block of a cluster takes some of the tile's rows.
namespace ferrite::cuda {

// Of a grouped matmul, a bound.
Expr tile_count(const GemmText& text);

Expr block_count(const GemmShape& shape, const Expr& tiles);

// Where groups divide K, their tiles differ in length. The whole block sorts the groups, longest
// first, and the clusters take them back and forth, so that all get about as much work.
void sort_groups(GemmText& text);

// Declares `tile`, the number of the cluster's tile number `phase`, which may be empty for 0.
void start_tile_walk(SourceWriter& out, const GemmShape& shape, const std::string& phase);

// Opens a loop over every `period`-th of the cluster's tiles. It defines the variables that
// GemmText names.
void open_tile_loop(GemmText& text, int period);

// Leaves `tile` counting from the start of the next matmul that shares the launch.
void close_tile_loop(GemmText& text);

}  // namespace ferrite::cuda
