#pragma once

#include "targets/cuda/matmul/gemm_text.h"

// The tile scheduler. Tiles are numbered through the whole nest, and dealt out among the clusters
// in turn. Each block of a cluster takes some of the tile's rows.
namespace ferrite::cuda {

Expr block_count(const GemmText& text);

// Opens a loop over every `period`-th of the cluster's tiles, from number `phase`, which may be
// empty for 0. It defines the variables that GemmText names.
void open_tile_loop(GemmText& text, const std::string& phase, int period);

}  // namespace ferrite::cuda
