#include <algorithm>
#include <optional>

#include "schedule/one_pass.h"
#include "schedule/slices.h"
#include "schedule/split.h"
#include "support/integer.h"
#include "sym/polynomial.h"
#include "targets/cuda/emit/packing.h"
#include "targets/cuda/tilings/problem.h"

namespace ferrite::cuda {
namespace {

constexpr int kLargestBlock = 1024;
constexpr int kSmallBlock = 128;
constexpr int kRegisterFile = 64 << 10;  // of a multiprocessor, and the most that a block can have
constexpr int kWorkingRegisters = 32;    // that a thread needs beside the data it holds

int sweeps_of(const LoopNest& nest) {
  const std::vector<Placement> placements = place(nest);
  int sweeps = 1;
  for (OpId id = 0; id < nest.body.size(); ++id) {
    const int own = placements[id].level == Level::Element ? 1 : 0;
    sweeps = std::max(sweeps, placements[id].pass + own);
  }
  return sweeps;
}

class RowTiler {
 public:
  explicit RowTiler(const Problem& problem)
      : problem_(problem),
        nest_(problem.nest),
        whole_lanes_(problem.lanes_dividing(nest_.extents.back(), problem.lanes)),
        // Only a row of one axis can have a head and a tail.
        lanes_(nest_.inner().size() == 1 && problem.row_length >= 4 * problem.lanes ? problem.lanes
                                                                                    : whole_lanes_),
        packs_(std::max<int64_t>(problem.row_length / lanes_, 1)) {}

  Tilings propose() {
    if (nest_.body.has(OpKind::Scan)) return {scanning()};
    if (nest_.body.has(OpKind::ColumnSum)) add_column_sums();

    const std::optional<Tiling> usual = resident(lanes_, kUsualWords, kUsualBlock * 2, 1);
    if (usual) {
      add_short_rows(*usual);
    } else {
      add_long_rows();
    }
    return tilings_;
  }

 private:
  void add(const std::optional<Tiling>& tiling) {
    if (tiling) tilings_.push_back(*tiling);
  }

  Tiling shaped(int lanes, int unroll, int threads, int block) const {
    const int64_t rows = std::min<int64_t>(block / threads, power_of_two_at_least(problem_.rows));
    return {.skeleton = Skeleton::Row,
            .lanes = lanes,
            .unroll = unroll,
            .outer_threads = std::max({static_cast<int>(rows), 32 / threads, 1}),
            .inner_threads = threads};
  }

  // Holds the row in about `words` registers a thread, if that takes no more than these threads.
  std::optional<Tiling> resident(int lanes, int words, int most_threads, int most_cluster) const {
    const int64_t packs = std::max<int64_t>(problem_.workload.longest_row / lanes, 1);
    // A few rows are better spread thinly, over more threads.
    const int64_t spare = problem_.rows * packs_ / problem_.busy_threads();
    const int most_unroll = problem_.packs_in(words, lanes);
    if (packs > int64_t{most_unroll} * most_threads * most_cluster) return std::nullopt;
    const int64_t cluster = power_of_two_at_least(ceil_quotient(packs, most_unroll * most_threads));
    const int64_t share = ceil_quotient(packs, cluster);
    // Threads side by side should fill a 32-byte sector at least.
    const int64_t least = std::min<int64_t>(share, lanes > 1 ? 2 : 8);
    const int64_t wanted = ceil_quotient(share, std::clamp<int64_t>(spare, 1, most_unroll));
    const int threads = row_threads(std::clamp<int64_t>(wanted, least, most_threads));
    Tiling tiling =
        shaped(lanes, static_cast<int>(ceil_quotient(share, threads)), threads, kSmallBlock);
    tiling.resident = true;
    tiling.cluster = static_cast<int>(cluster);
    if (cluster > 1) tiling.outer_threads = 1;
    return tiling;
  }

  Tiling looped(int words, int most_threads) const {
    const int unroll =
        static_cast<int>(std::min<int64_t>(problem_.packs_in(words, lanes_), packs_));
    const int64_t threads = std::min<int64_t>(power_of_two_at_most(packs_ / unroll), most_threads);
    return shaped(lanes_, unroll, static_cast<int>(threads), kSmallBlock);
  }

  std::optional<Tiling> sliced(int words, int threads, int crowding) const {
    Tiling tiling = looped(words, threads);
    const int per_core = crowding * kBusyThreads / threads;
    const Expr groups = ceil_div(product(nest_.outer()), tiling.outer_threads);
    const int64_t step = int64_t{tiling.inner_threads} * tiling.unroll * lanes_;
    tiling.slices = slices_to_fill(problem_.chip, per_core, groups, product(nest_.inner()), step);
    const bool pays =
        problem_.value(tiling.slices) > 1 && can_slice(nest_) && !nest_.body.has(OpKind::ColumnSum);
    return pays ? std::optional(tiling) : std::nullopt;
  }

  std::optional<Tiling> looped_in_cluster(int threads) const {
    Tiling tiling = looped(kUsualWords, threads);
    const int64_t steps = packs_ / (int64_t{threads} * tiling.unroll);
    tiling.cluster = static_cast<int>(
        power_of_two_at_most(std::min<int64_t>(steps, std::min(problem_.most_cluster, 8))));
    return tiling.cluster > 1 && tiling.outer_threads == 1 ? std::optional(tiling) : std::nullopt;
  }

  void add_short_rows(const Tiling& usual) {
    const std::optional<Tiling> lean = resident(lanes_, kUsualWords / 2, kLargestBlock, 1);
    const std::optional<Tiling> dense = resident(lanes_, kUsualWords * 2, kUsualBlock * 2, 1);
    if (repeated_axis(true) >= 0) {
      add(repeating(dense, 8));
      add(repeating(usual, 8));
      add(repeating(dense, 4));
    }
    add(usual);
    add(dense);
    add(lean);
    add(repeating(usual, 4));
    add(repeating(lean, 4));
    if (lanes_ > 2) add(resident(lanes_ / 2, kUsualWords, kLargestBlock, 1));
    add(looped(kUsualWords, kUsualBlock));
  }

  void add_long_rows() {
    const int cluster = problem_.most_cluster;
    const bool rereads = sweeps_of(with_one_pass_reducers(nest_)) > 1;
    const std::optional<Tiling> split = sliced(kUsualWords, kUsualBlock, 1);
    const auto add_resident = [&] {
      add(resident(lanes_, 2 * kUsualWords, kUsualBlock * 2, cluster));
      add(resident(lanes_, 2 * kUsualWords, kUsualBlock, cluster));
      add(resident(lanes_, 4 * kUsualWords, kUsualBlock, cluster));
      add(resident(lanes_, kUsualWords, kUsualBlock * 2, cluster));
      add(resident(lanes_, 2 * kUsualWords, kLargestBlock, cluster));
      add(resident(lanes_, 4 * kUsualWords, kUsualBlock * 2, cluster));
    };
    if (rereads) add_resident();
    add(split);
    if (rereads) add(looped_in_cluster(kUsualBlock * 2));
    add(looped(kUsualWords, kUsualBlock * 2));
    if (split) add(looped_in_cluster(kUsualBlock * 2));
    add(sliced(kUsualWords, kUsualBlock * 2, 2));
    add(looped(kUsualWords, kUsualBlock));
    add(looped(2 * kUsualWords, kUsualBlock));
    add(sliced(2 * kUsualWords, kUsualBlock, 1));
    add(sliced(kUsualWords, kUsualBlock, 8));
    add(looped(kUsualWords, kLargestBlock));
  }

  // The longest outer axis along which some load of the row is the same, or -1. If `narrow`, only a
  // load that cannot be wide counts.
  int repeated_axis(bool narrow) const {
    const Packing packing(nest_, problem_.assumptions, problem_.axis, lanes_, anchor());
    int best = -1;
    for (OpId id = 0; id < nest_.body.size(); ++id) {
      const Op& op = nest_.body[id];
      if (op.kind != OpKind::Load || !op.inputs().empty() || !packing.varies(id)) continue;
      if (narrow && packing.is_wide(id)) continue;
      for (int axis = 0; axis < nest_.outer_rank; ++axis) {
        if (op.index[0].uses_axis(axis)) continue;
        if (best < 0 || problem_.value(nest_.extents[axis]) > problem_.value(nest_.extents[best]))
          best = axis;
      }
    }
    return best;
  }

  std::optional<Expr> anchor() const {
    if (nest_.inner().size() > 1) return std::nullopt;
    return best_anchor(nest_, problem_.assumptions, lanes_);
  }

  // Gives each thread several rows, which share some loads.
  std::optional<Tiling> repeating(std::optional<Tiling> tiling, int rows) const {
    const int narrow = repeated_axis(true);
    const int axis = narrow >= 0 ? narrow : repeated_axis(false);
    if (!tiling || axis < 0 || nest_.body.has(OpKind::ColumnSum)) return std::nullopt;
    if (const std::optional<Expr> offset = anchor()) {
      // A thread's rows must be aligned alike.
      const std::optional<Expr> stride = stride_of(*offset, axis);
      if (!stride) return std::nullopt;
      while (!problem_.assumptions.divides(lanes_, *stride * tiling->outer_threads))
        tiling->outer_threads *= 2;
    }
    const int64_t along = problem_.value(nest_.extents[axis]) / tiling->outer_threads;
    const int64_t spare = problem_.rows * tiling->inner_threads / (2 * problem_.busy_threads());
    tiling->tile_axis = axis;
    tiling->rows_each =
        static_cast<int>(power_of_two_at_most(std::min<int64_t>({rows, along, spare})));
    const bool fits = tiling->outer_threads * tiling->inner_threads <= 2 * kUsualBlock;
    return fits && tiling->rows_each > 1 ? tiling : std::nullopt;
  }

  void add_column_sums() {
    const auto sums = std::count_if(nest_.body.begin(), nest_.body.end(),
                                    [](const Op& op) { return op.kind == OpKind::ColumnSum; });
    const int lanes = whole_lanes_;
    const int64_t packs = std::max<int64_t>(problem_.workload.longest_row / lanes, 1);
    // Accumulators, loads in flight, shared loads, and the values that outlive a merge.
    const int64_t words = sums * lanes + problem_.words_per_pack(lanes) + 2 * lanes;
    for (const int block : {kUsualBlock, 2 * kUsualBlock, kSmallBlock}) {
      for (const int unroll : {2, 1, 4}) {
        const int64_t registers = unroll * words + kWorkingRegisters;
        if (packs > int64_t{unroll} * kLargestBlock || (unroll > 1 && unroll > packs / 8)) continue;
        const int threads = row_threads(ceil_quotient(packs, unroll));
        Tiling tiling = shaped(lanes, unroll, threads, block);
        const int64_t fitting = kRegisterFile / (registers * threads * tiling.outer_threads);
        if (fitting == 0 || registers > 255) continue;
        tiling.resident = true;
        tiling.column_sums = true;
        tiling.slices = slices_to_fill(problem_.chip, static_cast<int>(fitting), 1,
                                       product(nest_.outer()), 2 * tiling.outer_threads);
        add(tiling);
      }
    }
  }

  Tiling scanning() const {
    const auto is_contiguous = [&](int axis) {
      return std::any_of(nest_.body.begin(), nest_.body.end(), [&](const Op& op) {
        return op.accesses_memory() && walk_of(op, axis, problem_.placements) == Walk::Contiguous;
      });
    };
    const bool many = problem_.rows >= 32 * problem_.chip.cores;
    if (many && !is_contiguous(problem_.axis) && is_contiguous(nest_.outer_rank - 1)) {
      return shaped(1, problem_.packs_in(kUsualWords, 1), 1, kSmallBlock);
    }
    const int64_t packs = std::max<int64_t>(problem_.row_length / whole_lanes_, 1);
    const int64_t threads =
        std::min<int64_t>(power_of_two_at_least(packs), many ? 32 : 2 * kUsualBlock);
    const int64_t unroll =
        std::min<int64_t>(ceil_quotient(packs, threads), whole_lanes_ > 1 ? 2 : 4);
    return shaped(whole_lanes_, static_cast<int>(unroll), static_cast<int>(threads), kSmallBlock);
  }

  const Problem& problem_;
  const LoopNest& nest_;
  int whole_lanes_;  // that divide the last axis
  int lanes_;
  int64_t packs_;  // in a representative row
  Tilings tilings_;
};

}  // namespace

Tilings row_tilings(const Problem& problem) { return RowTiler(problem).propose(); }

}  // namespace ferrite::cuda
