#include <algorithm>

#include "codegen/scan_chunks.h"
#include "support/integer.h"
#include "targets/cuda/emit/kernel_text.h"
#include "targets/cuda/tilings/problem.h"

namespace ferrite::cuda {
namespace {

// Steps that a thread takes through a chunk, and through a row before chunks are worth their
// launches.
constexpr int kChunkSteps = 4;
constexpr int kMostUnchunkedSteps = 6;
constexpr int kShortestChunk = 256;

// Rows that are neighbours in memory take a thread each.
bool scans_across(const Problem& problem) {
  const LoopNest& nest = problem.nest;
  const bool fills = problem.rows >= kWarp * (can_chunk(nest) ? 1 : problem.chip.cores);
  return fills && lies_across_rows(nest);
}

Tiling whole_rows(const Problem& problem) {
  if (scans_across(problem)) {
    // Few threads need many loads in flight each, and small blocks to spread evenly.
    const bool are_few = 2 * problem.rows < problem.busy_threads();
    return {.skeleton = Skeleton::Row,
            .unroll = problem.packs_in(are_few ? 2 * kManyWords : kUsualWords, 1),
            .outer_threads = are_few ? kWarp : kSmallBlock};
  }
  const int lanes = problem.lanes_dividing(problem.nest.extents.back(), problem.lanes);
  const int64_t packs = std::max<int64_t>(problem.row_length / lanes, 1);
  const bool many = problem.rows * kSmallBlock >= problem.busy_threads() / 2;
  const int most_threads = !many ? 2 * kUsualBlock : packs < 2 * kSmallBlock ? kWarp : kSmallBlock;
  const auto threads =
      static_cast<int>(std::min<int64_t>(power_of_two_at_least(packs), most_threads));
  const int64_t unroll = std::min<int64_t>(ceil_quotient(packs, threads), lanes > 1 ? 2 : 4);
  return {.skeleton = Skeleton::Row,
          .lanes = lanes,
          .unroll = static_cast<int>(unroll),
          .outer_threads = std::max(kSmallBlock / threads, 1),
          .inner_threads = threads};
}

// Each thread holds about `keys` of the row, which is rounded up to a power of two.
Tiling sorting(const Problem& problem, int64_t keys) {
  const int64_t places = power_of_two_at_least(problem.row_length);
  keys = std::clamp<int64_t>(keys, ceil_quotient(places, kLargestBlock), places);
  const auto threads = static_cast<int>(places / keys);
  const int lanes = problem.lanes_dividing(
      problem.nest.extents.back(), static_cast<int>(std::min<int64_t>(problem.lanes, keys)));
  return {.skeleton = Skeleton::Row,
          .persistent = true,
          .lanes = lanes,
          .unroll = static_cast<int>(keys / lanes),
          .outer_threads = std::max(kSmallBlock / threads, 1),
          .inner_threads = threads};
}

// Comparisons within a thread are the cheapest, but a few rows need all the threads they can get.
Tilings sort_tilings(const Problem& problem) {
  constexpr int kMostKeys = 16;
  const int64_t spare = problem.rows * problem.row_length / (problem.busy_threads() / 2);
  const int64_t keys = std::clamp<int64_t>(power_of_two_at_most(spare), 4, kMostKeys);
  return {sorting(problem, keys), sorting(problem, keys / 2)};
}

}  // namespace

Tilings scan_tilings(const Problem& problem) {
  if (std::ranges::any_of(problem.nest.body, &Op::sorts)) return sort_tilings(problem);
  const Tiling whole = whole_rows(problem);
  const int step = whole.inner_threads * whole.unroll * whole.lanes;
  const bool idles = problem.rows * whole.inner_threads * 4 <= problem.busy_threads();
  // A costly merge makes each step as long as several.
  const auto adds_logs = [](const Op& op) {
    return op.kind == OpKind::Scan && op.reducer() == Reducer::LogAddExp;
  };
  const bool is_costly =
      whole.inner_threads > kSmallBlock && std::ranges::any_of(problem.nest.body, adds_logs);
  const int64_t steps = ceil_quotient(problem.row_length, step);
  if (!idles || !can_chunk(problem.nest) || steps <= (is_costly ? 1 : kChunkSteps)) {
    return {whole};
  }
  // A chunk's block will be a small one, since chunks are many. Every core should get some.
  int64_t chunk = step / std::max(whole.inner_threads / kSmallBlock, 1) * kChunkSteps;
  const int64_t share = problem.rows * problem.row_length / problem.chip.cores;
  if (whole.inner_threads > 1)
    chunk = std::min(chunk, std::max<int64_t>(power_of_two_at_most(share), kShortestChunk));
  const Tiling chunked{.skeleton = Skeleton::Row, .scan_chunk = static_cast<int>(chunk)};
  if (chunk >= problem.row_length) return {whole};
  return is_costly || steps > kMostUnchunkedSteps ? Tilings{chunked, whole}
                                                  : Tilings{whole, chunked};
}

}  // namespace ferrite::cuda
