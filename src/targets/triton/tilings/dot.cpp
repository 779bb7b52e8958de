// Tilings for `tl.dot`: the tiles that the matrix unit's memories hold, the cheapest first.
#include <algorithm>

#include "support/integer.h"
#include "targets/triton/dot/footprint.h"
#include "targets/triton/tilings/problem.h"

namespace ferrite::triton {
namespace {

constexpr int kTallestTile = 128, kWidestTile = 256;
// A block mask's blocks have this side, so a tile that divides it lies within one.
constexpr int kMostKeys = 128;
// Loading an element of a factor costs about as much as this many of the multiplications.
constexpr int kLoadCost = 64;
constexpr int kUsualStages = 3;
constexpr int kStepBytes = 128;  // along K on a GPU: a line of its cache
constexpr int kLongestNpuStep = 256;
// Of a GPU's accumulators: what a warp holds in ease, and how many fewer fp32 takes, whose factors
// are in registers too.
constexpr int kWarpAccumulatorBytes = 16 << 10, kSingleShare = 4;
constexpr int kMostWarpAccumulatorBytes = 24 << 10;

class DotTiler {
 public:
  explicit DotTiler(const Problem& problem)
      : problem_(problem),
        description_(problem.description),
        products_(Products::of(problem.nest).value()),
        is_npu_(description_.family == Family::Ascend),
        // In attention the sum's columns are a whole head, and the keys are tiled in their place.
        across_(products_.inner.empty() ? products_.columns : products_.terms) {}

  Tilings all() const {
    Tilings tilings;
    const int widest = products_.inner.empty() ? kWidestTile : kMostKeys;
    for (int columns = side(across_, widest); columns >= kLeastDotSide; columns /= 2) {
      for (int rows = side(products_.rows, kTallestTile); rows >= kLeastDotSide; rows /= 2) {
        Tiling tiling = tiling_of(rows, columns);
        const bool is_least = rows == kLeastDotSide && columns == kLeastDotSide;
        if (shrink_to_fit(tiling) || is_least) tilings.push_back(std::move(tiling));
      }
    }
    std::ranges::stable_sort(tilings, {}, [&](const Tiling& tiling) { return cost(tiling); });
    if (is_npu_) return tilings;
    Tilings deeper;
    for (Tiling tiling : tilings) {
      ++tiling.unroll;
      if (fits(tiling) && deeper.size() < kUsualStages) deeper.push_back(std::move(tiling));
    }
    tilings.insert(tilings.begin() + std::min<int64_t>(std::ssize(tilings), kUsualStages),
                   deeper.begin(), deeper.end());
    return tilings;
  }

 private:
  int side(int axis, int64_t most) const {
    return static_cast<int>(
        std::clamp<int64_t>(power_of_two_at_least(problem_.extent(axis)), kLeastDotSide, most));
  }

  int whole(int axis) const {
    const int64_t padded = ceil_quotient(problem_.extent(axis), kLeastDotSide) * kLeastDotSide;
    const bool any_extent = description_.dialect == Family::Ascend;
    return static_cast<int>(any_extent ? padded : power_of_two_at_least(padded));
  }

  Tiling tiling_of(int rows, int columns) const {
    Tiling tiling = problem_.blank();
    tiling.tile[products_.rows] = rows;
    tiling.tile[across_] = columns;
    if (products_.inner.empty()) {
      tiling.tile[products_.terms] =
          side(products_.terms, is_npu_ ? kLongestNpuStep : kStepBytes / byte_size(products_.type));
    } else {
      tiling.tile[products_.columns] = whole(products_.columns);
      for (const auto& [id, inner] : products_.inner) tiling.tile[inner.terms] = whole(inner.terms);
    }
    tiling.unroll = is_npu_ ? 1 : kUsualStages;
    // Warps that split the scores' columns would pass their weights through shared memory.
    const bool may_have_eight = products_.inner.empty() || rows == kTallestTile;
    const bool needs_eight = accumulator_bytes(footprint(tiling)) > 4 * kWarpAccumulatorBytes;
    tiling.warps = may_have_eight && needs_eight ? 8 : 4;
    return tiling;
  }

  DotFootprint footprint(const Tiling& tiling) const {
    return footprint_of(problem_.nest, products_, tiling, description_);
  }

  int64_t accumulator_bytes(const DotFootprint& needs) const {
    return needs.accumulator * (!is_npu_ && products_.type == DType::F32 ? kSingleShare : 1);
  }

  bool fits(const Tiling& tiling) const {
    const DotFootprint needs = footprint(tiling);
    const MatrixUnit& unit = description_.matrix;
    const int64_t most_sums = is_npu_ || products_.inner.empty()
                                  ? unit.accumulator_bytes
                                  : int64_t{tiling.warps} * kMostWarpAccumulatorBytes;
    return needs.staging <= unit.staging_bytes && needs.operand <= unit.operand_bytes &&
           accumulator_bytes(needs) <= most_sums && needs.vector <= needs.most_vector;
  }

  // By a matmul's step along K, and then by one stage of the pipeline.
  bool shrink_to_fit(Tiling& tiling) const {
    int& step = tiling.tile[products_.terms];
    while (products_.inner.empty() && step > kLeastDotSide && !fits(tiling)) step /= 2;
    if (tiling.unroll > 1 && !fits(tiling)) --tiling.unroll;
    return fits(tiling);
  }

  // The work of the busiest core.
  double cost(const Tiling& tiling) const {
    const auto tiles = [&](int axis) {
      return ceil_quotient(problem_.extent(axis), tiling.tile[axis]);
    };
    int64_t programs = 1;
    for (int axis = 0; axis < problem_.nest.outer_rank; ++axis) programs *= tiles(axis);
    if (products_.limit.axis >= 0 &&
        products_.limit.axis != products_.terms)  // the groups share it
      programs = tiles(products_.rows) * tiles(products_.columns);
    const int rows = tiling.tile[products_.rows], columns = tiling.tile[across_];
    const int64_t steps = products_.inner.empty() ? 1 : tiles(across_);
    return static_cast<double>(ceil_quotient(programs, description_.matrix.cores) * steps) *
           (rows * columns + kLoadCost * (rows + columns));
  }

  const Problem& problem_;
  const Description& description_;
  Products products_;
  bool is_npu_;
  int across_;
};

}  // namespace

Tilings dot_tilings(const Problem& problem) { return DotTiler(problem).all(); }

}  // namespace ferrite::triton
