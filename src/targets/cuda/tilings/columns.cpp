#include <algorithm>

#include "schedule/slices.h"
#include "schedule/split.h"
#include "support/integer.h"
#include "targets/cuda/tilings/problem.h"

namespace ferrite::cuda {
namespace {

// A thread that takes more steps than this, each as long as a trip to memory, is better relieved by
// slices, for all that they cost a second launch.
constexpr int kMostSerialSteps = 6;

// Threads side by side whose packs make up whole cache lines.
constexpr int kNarrowBlock = 8;

// The unroll, at most `most`, that covers `length` in as few steps as `most` does.
int even_unroll(int64_t length, int most) {
  return static_cast<int>(ceil_quotient(length, ceil_quotient(length, most)));
}

Tiling column_tiling(const Problem& problem, int lanes, int words, int threads, int crowding) {
  const LoopNest& nest = problem.nest;
  const int64_t packs = std::max<int64_t>(problem.rows / lanes, 1);
  const int most_unroll = problem.packs_in(words, lanes);

  // Threads share a column only as far as that is needed to fill the chip.
  const int64_t wanted = power_of_two_at_least(crowding * problem.busy_threads() / packs);
  const int64_t useful = power_of_two_at_least(ceil_quotient(problem.row_length, most_unroll));
  const int64_t sharing = std::min(wanted, useful);
  const auto shaped = [&](int least_width) {
    const int64_t width =
        std::min(power_of_two_at_least(packs), std::max<int64_t>(threads / sharing, least_width));
    const int64_t height = std::max(std::min(sharing, threads / width), 32 / width);
    return Tiling{.skeleton = Skeleton::Column,
                  .lanes = lanes,
                  .unroll = even_unroll(
                      ceil_quotient(problem.row_length, std::max<int64_t>(height, 1)), most_unroll),
                  .outer_threads = static_cast<int>(width),
                  .inner_threads = static_cast<int>(std::max<int64_t>(height, 1))};
  };

  Tiling tiling = shaped(lanes > 1 ? kNarrowBlock : 32);
  const int64_t step = int64_t{tiling.inner_threads} * tiling.unroll;
  tiling.resident = problem.workload.longest_row <= step;
  const bool idles = packs * tiling.inner_threads * 2 <= problem.busy_threads();
  if (!idles || problem.row_length <= step * kMostSerialSteps || !can_slice(nest)) return tiling;

  tiling = shaped(32);
  const Expr groups = ceil_div(floor_div(product(nest.outer()), lanes), tiling.outer_threads);
  tiling.slices =
      slices_to_fill(problem.chip, crowding * kBusyThreads / threads, groups, product(nest.inner()),
                     int64_t{tiling.inner_threads} * tiling.unroll * 2);
  return tiling;
}

}  // namespace

Tilings column_tilings(const Problem& problem) {
  const int lanes = problem.lanes_dividing(problem.nest.outer().back(), problem.lanes);
  Tilings tilings{column_tiling(problem, lanes, 2 * kUsualWords, kUsualBlock, 1),
                  column_tiling(problem, lanes, kUsualWords, kUsualBlock, 2),
                  column_tiling(problem, lanes, kUsualWords, 2 * kUsualBlock, 1),
                  column_tiling(problem, lanes, 2 * kUsualWords, kUsualBlock / 2, 4)};
  for (const int words : {kUsualWords, 2 * kUsualWords, 3 * kUsualWords}) {
    for (const int crowding : {1, 2, 8}) {
      tilings.push_back(column_tiling(problem, lanes, words, kUsualBlock, crowding));
    }
  }
  if (lanes > 1) tilings.push_back(column_tiling(problem, lanes / 2, kUsualWords, kUsualBlock, 2));
  return tilings;
}

}  // namespace ferrite::cuda
