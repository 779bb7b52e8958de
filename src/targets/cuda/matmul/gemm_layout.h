#pragma once

#include "targets/cuda/emit/kernel_text.h"
#include "targets/cuda/matmul/gemm_nest.h"

namespace ferrite::cuda {

inline constexpr int kWarpgroupWarps = 4;
inline constexpr int kConsumers = 2;  // warpgroups, after the producer's
inline constexpr int kConsumerWarps = kConsumers * kWarpgroupWarps;
inline constexpr int kWgmmaRows = 64, kWarpRows = kWgmmaRows / kWarpgroupWarps;
inline constexpr int kLineBytes = 128;  // of an operand's lines in shared memory: a step along K

inline constexpr int kMostSortedGroups = 256;
inline constexpr int kMostLoadSlots = 8;  // of a warp's staging

inline constexpr int kMostHeldRegisters = 192;  // through the main loop, of a consumer's 232

// How a block runs a GemmNest. It is kept in a Tiling's fields.
struct GemmShape {
  int rows = 128, columns = 256;  // of a tile; the columns are shared out among the products
  int consumer_rows = 64;         // all of them, if the consumers take whole tiles in turn
  int cluster = 2;                // blocks one below the other, which share their B
  int stages = 4;
  int piece_columns = 64;  // that a warp's epilogue does at a time
  int blocks = 2;          // the most in the grid: a multiple of the cluster
  bool has_wgmma = true;   // or else mma.sync, with no producer and no staging

  static GemmShape of(const Tiling& tiling);
  Tiling tiling() const;

  bool takes_turns() const { return has_wgmma && consumer_rows == rows; }
  int threads() const {
    return (has_wgmma ? 1 + kConsumers : rows / consumer_rows) * kWarpgroupWarps * kWarp;
  }
  int row_blocks() const { return consumer_rows / kWgmmaRows; }
  int stage_bytes() const { return (rows + columns) * kLineBytes; }
};

inline bool is_pipelined(const Tiling& tiling) { return tiling.stages > 0; }

// What lies where in a block's shared memory: the stages, each consumer warp's staging, and the
// barriers. A warp stages each of the epilogue's tiled accesses in a ring of boxes, a piece each.
// Only the rings depend on the nest, so matmuls can share a launch.
struct SharedLayout {
  int load_slots = 0, store_slots = 0;
  std::vector<int> loads, stores;  // each ring's offset in its warp's staging
  int staging = 0, warp_bytes = 0;
  int barriers = 0, bytes = 0;
  int group_tables = 0;  // for sort_groups, where further matmuls' barriers would be

  // With the longest rings that fit. Empty if none do.
  static std::optional<SharedLayout> of(const Body& body, const GemmNest& gemm,
                                        const GemmShape& shape);
};

// The registers that a thread's sums and their scales take in the main loop.
int sum_registers(const GemmNest& gemm, const GemmShape& shape);

int box_bytes(const Op& access, const GemmShape& shape);

// How many pieces a warp cuts its part of a tile into: across, and in all.
int pieces_across(const GemmNest& gemm, const GemmShape& shape);
int piece_count(const GemmNest& gemm, const GemmShape& shape);

}  // namespace ferrite::cuda
