#pragma once

#include <algorithm>
#include <bit>

#include "targets/cuda/emit/kernel_text.h"

namespace ferrite::cuda {

inline constexpr int kQuads = 8, kMembers = 4;  // see prelude/8_fragments.cuh
inline constexpr int kSharedPadding = 4;        // spreads a warp's sums over the banks

// How a block's warps share a product on tensor cores. It is kept in a Tiling's fields.
struct WarpLayout {
  int rows = kQuads, columns = 2 * kQuads;  // of a warp's results: multiples of these
  int run = 1, runs = 1;                    // a member's elements along K: runs of neighbours
  int lanes = 1;                            // columns that are neighbours in a thread
  int column_warps = 1, depth_warps = 1;

  static WarpLayout of(const Tiling& tiling) {
    return {tiling.tile.at(0), tiling.tile.at(1),    tiling.tile.at(2),           tiling.unroll,
            tiling.lanes,      tiling.outer_threads, tiling.inner_threads / kWarp};
  }

  Tiling tiling(Skeleton skeleton) const {
    return {.skeleton = skeleton,
            .lanes = lanes,
            .unroll = runs,
            .outer_threads = column_warps,
            .inner_threads = depth_warps * kWarp,
            .tile = {rows, columns, run}};
  }

  int step() const { return kMembers * run * runs; }
  int block_columns() const { return columns * column_warps; }
  // Of a warp's rows, those that may exist.
  int held_rows(const Expr& all) const {
    return all.is_constant() ? static_cast<int>(std::clamp<int64_t>(all.constant(), 1, rows))
                             : rows;
  }
  // For the warps' sums.
  int64_t shared_bytes(int64_t dots, const Expr& all_rows) const {
    return dots * depth_warps * held_rows(all_rows) * (block_columns() + kSharedPadding) *
           byte_size(DType::F32);
  }
  // The threads that each of a prologue's rows gets, or 0 if rows would straddle warps.
  int row_threads(int64_t all_rows) const {
    const int threads = column_warps * depth_warps * kWarp /
                        static_cast<int>(std::bit_ceil(static_cast<uint64_t>(all_rows)));
    return threads % kWarp == 0 || kWarp % threads == 0 ? threads : 0;
  }
};

inline bool uses_tensor_cores(const Tiling& tiling) { return !tiling.tile.empty(); }

}  // namespace ferrite::cuda
