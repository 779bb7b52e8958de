#include <algorithm>

#include "codegen/split.h"
#include "ir/axes.h"
#include "support/integer.h"
#include "sym/bounds.h"
#include "targets/cuda/emit/warp_layout.h"
#include "targets/cuda/tilings/problem.h"

namespace ferrite::cuda {
namespace {

constexpr int kHalvesInAPack = 8;
constexpr int kNarrowHeads = 128, kWideHeads = 256;  // a key's elements and a value's together
constexpr int64_t kMostQueries = 16, kWidestKey = 256;
constexpr int64_t kFewestKeyElements = 1 << 12;  // that repay building a kernel
constexpr int kMostBlocksOfARow = 8, kClusterWarps = 32, kFewestBlockKeys = 64,
              kPeakBytes = 1 << 10;

class FewQueriesTiler {
 public:
  explicit FewQueriesTiler(const Problem& problem)
      : problem_(problem),
        form_(problem.nest),
        rows_(points_of(problem.nest, form_.row_axes)),
        keys_(problem.nest.extents[form_.key_axis]) {
    const Expr& depth = problem.nest.extents[form_.depth_axis];
    const Expr& width = problem.nest.extents[form_.width_axis];
    layout_.run = problem.lanes_dividing(depth, kHalvesInAPack);
    const int least_run = std::max(layout_.run, 4);  // an instruction takes four of each member's
    layout_.runs =
        static_cast<int>(ceil_quotient(depth.constant(), int64_t{kMembers} * least_run)) *
        least_run / layout_.run;
    // Narrower packs may leave less padding.
    layout_.lanes = problem.lanes_dividing(width, kHalvesInAPack);
    const auto padded = [&](int lanes) {
      const int grain = kQuads * std::max(lanes, 2);
      return static_cast<int>(ceil_quotient(width.constant(), grain)) * grain;
    };
    if (layout_.lanes > 2 && padded(layout_.lanes / 2) < padded(layout_.lanes)) layout_.lanes /= 2;
    layout_.columns = padded(layout_.lanes);
    if (problem.value(rows_) > kQuads && head_elements() <= kWideHeads) layout_.rows *= 2;
    blocks_ = points_of(problem.nest, form_.batch_axes) * ceil_div(rows_, layout_.rows);
  }

  // A step of decoding waits on one warp's instructions, so a few blocks are spread over clusters.
  // Only a wide search times the others: made-up data fills a cache to no likely length.
  Tilings propose() const {
    const int64_t blocks = problem_.value(blocks_);
    const auto cluster = static_cast<int>(power_of_two_at_most(std::clamp<int64_t>(
        std::min(problem_.chip.cores / blocks, problem_.value(keys_) / kFewestBlockKeys), 1,
        kMostBlocksOfARow)));
    const int64_t each = ceil_quotient(int64_t{problem_.chip.cores} * 16, blocks);
    const int warps = static_cast<int>(std::clamp<int64_t>(power_of_two_at_most(each), 4, 16));
    const int tile = head_elements() <= kNarrowHeads && layout_.rows == kQuads ? 32 : 16;
    const Tiling first = shaped(cluster, cluster > 1 ? kClusterWarps / cluster : warps, tile, 4);
    if (problem_.workload.search != Search::Wide) return {first};
    return {first,
            shaped(kMostBlocksOfARow, 4, 16, 4),
            shaped(1, warps, tile, 4),
            shaped(1, warps / 2, tile, 2),
            shaped(2, 4, 16, 2),
            shaped(1, 4, 16, 2),
            shaped(1, warps, tile, 16)};
  }

 private:
  int head_elements() const { return layout_.step() + layout_.columns; }

  // Keys are split among clusters only so far as leaves each warp `least_tiles`.
  Tiling shaped(int cluster, int warps, int tile, int least_tiles) const {
    WarpLayout layout = layout_;
    const int warp_bytes =
        layout.held_rows(rows_) * (layout.columns + kSharedPadding + 2) * byte_size(DType::F32);
    // A cluster's blocks send each other a mean, a greatest score and a sum of weights.
    const int sent_bytes = 3 * layout.held_rows(rows_) * layout.columns * byte_size(DType::F32);
    if (sent_bytes + kPeakBytes + 4 * warp_bytes > kMostSharedBytes) cluster = 1;
    cluster = std::min(cluster, problem_.most_cluster);
    const int room = kMostSharedBytes - (cluster > 1 ? sent_bytes + kPeakBytes : 0);
    // A core has 128 registers for each thread of 16 warps, and 168 for each of 12.
    const bool is_light = head_elements() <= kNarrowHeads && (layout.rows == kQuads || tile == 16);
    layout.depth_warps = static_cast<int>(
        power_of_two_at_most(std::min({warps, is_light ? 16 : 8, room / warp_bytes})));
    Tiling tiling = layout.tiling(Skeleton::Row);
    tiling.rows_each = tile;
    tiling.cluster = cluster;
    const int fitting = is_light                                               ? 16
                        : head_elements() * layout.rows <= kWideHeads * kQuads ? 12
                                                                               : 8;
    tiling.blocks_per_core = fitting / layout.depth_warps;
    const Expr slices =
        slices_to_fill(problem_.chip, tiling.blocks_per_core, blocks_ * cluster, keys_,
                       int64_t{layout.depth_warps} * cluster * tile * least_tiles);
    if (problem_.value(slices) > 1) tiling.slices = slices;
    return tiling;
  }

  const Problem& problem_;
  const AttentionNest form_;
  Expr rows_, keys_, blocks_;
  WarpLayout layout_;
};

}  // namespace

Tilings few_query_tilings(const Problem& problem) { return FewQueriesTiler(problem).propose(); }

bool beats_fused_attention(const AttentionProblem& problem, const Hardware& hardware) {
  return hardware.architecture >= kAmpere && is_half(problem.dtype) &&
         is_at_most(problem.queries, kMostQueries) && is_at_most(problem.depth, kWidestKey) &&
         nominal(problem.keys * problem.depth) >= kFewestKeyElements;
}

}  // namespace ferrite::cuda
