#include <algorithm>
#include <ranges>

#include "support/integer.h"
#include "targets/cuda/tilings/problem.h"

namespace ferrite::cuda {
namespace {

// A row this long loses little to its head and tail.
constexpr int kLongRow = 512;

constexpr int kBusyRow = 8;  // operations
constexpr int kNarrowestTile = 8;
constexpr int kWindowLoads = 4;

// Registers that a transposing thread may spend on its tile.
constexpr int kTileWords = 64;

// As many packs a thread as fit in `words`, while that leaves the chip enough threads.
int unroll_for(const Problem& problem, int words, int lanes) {
  const int64_t spare = problem.rows / lanes / (2 * problem.busy_threads());
  return static_cast<int>(
      power_of_two_at_most(std::min<int64_t>(problem.packs_in(words, lanes), spare)));
}

void add_runs(const Problem& problem, int lanes, bool flat, Tilings& tilings) {
  const auto add = [&](int words, int threads) {
    tilings.push_back({.flat = flat,
                       .lanes = lanes,
                       .unroll = unroll_for(problem, words, lanes),
                       .inner_threads = threads});
  };
  // Such a map may have nothing to do for most of its points, and should get past them quickly.
  const Packing packing(problem.nest, problem.assumptions, problem.axis, lanes);
  if (packing.common_mask() != kNoOp) add(kUsualWords, kUsualBlock);
  // Data that the cache can hold moves faster than small blocks can be started.
  if (problem.rows / lanes < 16 * problem.busy_threads()) add(kFewWords, kUsualBlock);
  add(kFewWords, kSmallBlock);
  add(kUsualWords, kUsualBlock);
  add(kFewWords, kUsualBlock * 2);
  add(kManyWords, kSmallBlock);
}

// For rows that are not whole packs.
void add_rows(const Problem& problem, Tilings& tilings) {
  const int lanes = problem.lanes;
  const int64_t packs = std::max<int64_t>(problem.value(problem.nest.extents.back()) / lanes, 1);
  // Each thread repeats the row's own work, so where that is much it should take more packs.
  const bool is_busy =
      std::count_if(problem.placements.begin(), problem.placements.end(),
                    [&](const Placement& at) { return (at.axes >> problem.axis) == 0; }) > kBusyRow;
  for (const int words : {is_busy ? kUsualWords : kFewWords, kFewWords, kUsualWords, kManyWords}) {
    const int unroll = unroll_for(problem, words, lanes);
    const int64_t blocks = ceil_quotient(packs, int64_t{kSmallBlock} * unroll);
    const int threads = std::max(row_threads(ceil_quotient(packs, blocks * unroll)), 16);
    tilings.push_back({.lanes = lanes,
                       .unroll = unroll,
                       .outer_threads = std::max(kSmallBlock / threads, 1),
                       .inner_threads = threads});
  }
}

void add_tiles(const Problem& problem, int down, Tilings& tilings) {
  const LoopNest& nest = problem.nest;
  int tallest = problem.lanes_dividing(nest.extents[down], problem.lanes);
  if (tallest == 1) tallest = 4;  // no wide loads either way, so the last tile may be ragged
  // A transposed store holds all its values until the tile is done, and a core must keep room for
  // a second block, whose loads overlap the first's arithmetic.
  const auto held = std::ranges::count_if(nest.body, [&](const Op& op) {
    return op.writes() && walk_of(op, down, problem.placements) == Walk::Contiguous;
  });
  int lanes = problem.lanes_dividing(nest.extents.back(), problem.lanes);
  if (held * lanes * tallest > kTileWords && lanes > 4) lanes /= 2;
  const int fitting =
      static_cast<int>(power_of_two_at_most(problem.packs_in(2 * kTileWords, lanes)));
  const auto add = [&](int unroll, int width, int threads) {
    const auto cover = [&](const Expr& extent, int step) {
      return power_of_two_at_least(ceil_quotient(problem.value(extent), step));
    };
    const int64_t across = cover(nest.extents.back(), lanes);
    const int64_t height =
        std::min(cover(nest.extents[down], unroll), threads / std::min<int64_t>(across, width));
    const int64_t breadth = std::min(across, threads / height);
    if (breadth * height < 64) return;  // matrices so small that the cache does the transposing
    tilings.push_back({.lanes = lanes,
                       .unroll = unroll,
                       .outer_threads = static_cast<int>(height),
                       .inner_threads = static_cast<int>(breadth),
                       .tile_axis = down,
                       .blocks_per_core = 1});
  };
  const int unroll = std::min(tallest, fitting);
  const int width = lanes > 1 ? 16 : 32;
  add(unroll, width, kUsualBlock);
  add(unroll, width / 2, kSmallBlock);
  add(std::max(unroll / 2, 1), width, kUsualBlock);
  add(unroll, width * 2, kUsualBlock);
}

// Whether every write runs through the whole nest in order, so that packs may straddle rows.
bool writes_densely(const LoopNest& nest) {
  const Expr position = linearize(make_axes(nest.extents), nest.extents);
  return std::all_of(nest.body.begin(), nest.body.end(), [&](const Op& op) {
    return !op.writes() || (op.index[0] - position).is_size();
  });
}

}  // namespace

Tilings map_tilings(const Problem& problem) {
  const LoopNest& nest = problem.nest;
  if (nest.rank() == 0) return {{.inner_threads = 32}};
  Tilings tilings;
  const int down = transposed_axis(nest);
  if (down >= 0 && problem.value(nest.extents.back()) >= kNarrowestTile)
    add_tiles(problem, down, tilings);

  const int whole =
      nest.rank() == 1 ? problem.lanes : problem.lanes_dividing(nest.extents.back(), problem.lanes);
  // Narrow loads cost less with fewer lanes, and a window has many.
  const Packing packing(nest, problem.assumptions, problem.axis, whole);
  const int narrow = problem.narrow_loads(packing);
  const auto is_interleaved = [&](OpId id) { return packing.interleaving(id).has_value(); };
  if (whole > 1 && std::ranges::any_of(std::views::iota(0, nest.body.size()), is_interleaved))
    tilings.push_back({.lanes = whole, .inner_threads = kSmallBlock});
  if (narrow >= kWindowLoads && whole > 1) {
    for (const int lanes : {2, 1}) {
      tilings.push_back({.lanes = lanes,
                         .unroll = std::min(2 * lanes, unroll_for(problem, narrow * 8, lanes)),
                         .inner_threads = kSmallBlock});
    }
  }
  if (whole < std::min(problem.lanes, 4)) {
    if (problem.value(nest.extents.back()) >= kLongRow) {
      add_rows(problem, tilings);
    } else if (writes_densely(nest)) {
      add_runs(problem, problem.lanes, true, tilings);
    }
  }
  if (whole > 2 && narrow > 1) add_runs(problem, whole / 2, false, tilings);
  add_runs(problem, whole, false, tilings);
  if (whole > 2) add_runs(problem, whole / 2, false, tilings);
  return tilings;
}

}  // namespace ferrite::cuda
