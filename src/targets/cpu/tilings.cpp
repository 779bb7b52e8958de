#include "targets/cpu/tilings.h"

#include <algorithm>
#include <ranges>

#include "codegen/access.h"
#include "codegen/neighbours.h"
#include "codegen/operand_packing.h"
#include "codegen/scan_chunks.h"
#include "codegen/split.h"
#include "ir/contraction.h"
#include "ir/footprint.h"
#include "ir/unroll.h"
#include "support/integer.h"
#include "sym/polynomial.h"
#include "targets/cpu/cost.h"
#include "targets/cpu/skeletons.h"

namespace ferrite::cpu {
namespace {

// All in elements.
constexpr int64_t kMapWidth = 4096;       // short enough to share out evenly
constexpr int64_t kTransposeWidth = 64;   // a few square tiles fit the first-level cache
constexpr int64_t kShortAxis = 4;         // would leave most of a pack idle
constexpr int64_t kLeastStripWidth = 64;  // threads that share a line would fight over it
constexpr int64_t kColumnWidth = 1024;    // a page of each row, beside as much of each sum

// Far enough to cover the latency of memory, near enough to stay in the first-level cache.
constexpr int kPrefetchBytes = 4096;

// A ColumnSum adds its slice's rows one after another, so its error grows with their number.
constexpr int64_t kRowsPerSlice = 64;
// With this many steps for each core, an uneven share costs little.
constexpr int kStepsPerCore = 4;

constexpr double kFewestJammedPoints = 1 << 15;  // that repay a longer build

// Room for a row of unknown length comes in few sizes, so that many buckets share a source.
int64_t room_for(int64_t longest_row) {
  int64_t room = 512;
  while (room < longest_row && room < kNoUpperBound / 4) room *= 4;
  return room;
}

class Chooser {
 public:
  Chooser(const LoopNest& nest, const Workload& workload, const Chip& chip)
      : nest_(nest), workload_(workload), chip_(chip) {}

  std::vector<Tiling> choose() {
    if (!nest_.has_inner()) {
      offer_maps();
    } else if (packs_across_rows()) {
      offer_columns();
    } else {
      offer_rows();
    }
    return with_traffic_choices();
  }

 private:
  // Traffic alone would count each part of a cat at the size of the whole.
  int64_t bytes_touched() const {
    double spanned = 0;
    for (const BufferFootprint& buffer : footprints_of(nest_, workload_.symbols)) {
      const double elements = static_cast<double>(buffer.offsets.high) + 1;
      spanned += elements * byte_size(buffer.dtype);
    }
    return static_cast<int64_t>(std::min(spanned, static_cast<double>(typical(traffic_of(nest_)))));
  }

  // Each layout with each way to move its data. The pool's order is what a quick search tries.
  std::vector<Tiling> with_traffic_choices() const {
    const int64_t bytes = bytes_touched();
    const int prefetch = bytes > chip_.cores * chip_.on_chip_bytes ? kPrefetchBytes : 0;
    // Past most of the shared cache, a result is gone from it before anything reads it.
    const bool streaming = bytes > chip_.shared_cache_bytes / 4 * 3;
    std::vector<Tiling> pool;
    const auto add = [&](Tiling tiling, int distance, bool streams) {
      tiling.prefetch = distance;
      tiling.streaming = streams;
      if (std::ranges::count(pool, tiling) == 0) pool.push_back(tiling);
    };
    add(offered_[0], prefetch, streaming);
    if (workload_.search == Search::None) return pool;
    // Whether streaming pays differs between processors more than anything else does.
    if (streaming) add(offered_[0], prefetch, false);
    if (workload_.search == Search::Quick) return pool;
    for (const Tiling& tiling : offered_) {
      for (const int distance : {prefetch, prefetch / 4, prefetch / 2, prefetch * 2, 0}) {
        // Timed alone, a kernel would not see what streaming a smaller result costs its reader.
        for (const bool streams : {false, streaming}) add(tiling, distance, streams);
      }
    }
    return pool;
  }

  int64_t typical(const Expr& size) const { return evaluate(size, workload_.symbols); }

  int64_t longest_row() const {
    const Expr length = product(nest_.inner());
    return length.is_constant() ? length.constant() : workload_.longest_row;
  }

  void offer(Tiling tiling) {
    // The other tilings of a map have packs along other axes.
    const bool is_plain =
        tiling.skeleton != Skeleton::Map || (tiling.tile_axis < 0 && !interleaves(tiling));
    tiling.packs_operands = is_plain && !tiling.column_sums && !Contraction::of(nest_) &&
                            !operands_to_pack(nest_, tiling.skeleton).empty();
    if (std::find(offered_.begin(), offered_.end(), tiling) == offered_.end()) {
      offered_.push_back(tiling);
    }
  }

  Tiling spanning(Skeleton skeleton, int64_t elements) const {
    const int lanes = chip_.vector_bytes / byte_size(DType::F32);
    const int64_t packs = std::max<int64_t>(ceil_quotient(elements, lanes), 1);
    return {.skeleton = skeleton, .lanes = lanes, .unroll = static_cast<int>(packs)};
  }

  // Slices for when `steps` alone would leave cores idle, each step having `work` elements.
  Expr slices_for(const Expr& steps, const Expr& work) const {
    if (chip_.cores == 1) return 1;
    const Expr slices = slices_to_fill(chip_, kStepsPerCore, steps, work, kLeastSliceWork);
    return typical(slices) > 1 && typical(steps) % chip_.cores != 0 ? slices : 1;
  }

  bool packs_across_rows() const {
    if (nest_.body.has(OpKind::Scan)) return lies_across_rows(nest_);
    const bool suits_columns =
        skeleton_of(nest_) == Skeleton::Column && !is_over_all_pairs() && !has_few_distant_rows();
    return suits_columns || is_short_and_packs_across();
  }

  // Whether an access of each element moves on from one row to the next.
  bool reads_across_rows() const {
    return std::ranges::any_of(nest_.body, [&](const Op& op) {
      if (!op.accesses_memory()) return false;
      const Mentions& used = op.index[0].mentions();
      return used.loaded ||
             (op.index[0].uses_axis(nest_.outer_rank - 1) && (used.axes & nest_.inner_mask()) != 0);
    });
  }

  // As among distances, where every row meets the same elements. They are few, and can be packed.
  bool is_over_all_pairs() const {
    constexpr int64_t kLongRow = 64;
    return !reads_across_rows() && typical(nest_.extents.back()) >= kLongRow;
  }

  // Then only the results lie side by side, and they would fill little of a pack.
  bool has_few_distant_rows() const {
    if (typical(nest_.outer().back()) > kShortAxis ||
        typical(nest_.extents.back()) <= 4 * kShortAxis)
      return false;
    const std::vector<Placement> placements = place(nest_);
    return std::ranges::none_of(nest_.body, [&](const Op& op) {
      return op.kind == OpKind::Load && (op.index[0].mentions().axes & nest_.inner_mask()) != 0 &&
             walk_of(op, nest_.outer_rank - 1, placements) == Walk::Contiguous;
    });
  }

  // Such a row would take longer to merge its lanes than to fill them, and need not be in lanes.
  bool is_short_and_packs_across() const {
    constexpr int64_t kShortRow = 32, kFewestRows = 8;
    if (nest_.outer_rank == 0 || nest_.body.has(OpKind::ColumnSum) || Contraction::of(nest_) ||
        typical(product(nest_.inner())) > kShortRow ||
        typical(nest_.outer().back()) < kFewestRows) {
      return false;
    }
    const std::vector<Placement> placements = place(nest_);
    // Gathers cost less than merging so few lanes, and then doing the row's own work in one.
    constexpr int64_t kGatheredRow = 12;
    const bool may_gather = typical(product(nest_.inner())) <= kGatheredRow &&
                            std::ranges::any_of(nest_.body, is_expensive, &Op::kind);
    return std::ranges::none_of(nest_.body, [&](const Op& op) {
      return (op.writes() || (op.kind == OpKind::Load && !may_gather)) &&
             walk_of(op, nest_.outer_rank - 1, placements) == Walk::Scattered;
    });
  }

  // A scatter keeps the order of its points.
  bool has_short_last_axis() const {
    if (nest_.rank() < 2 || nest_.body.has_atomics()) return false;
    const Expr& last = nest_.extents.back();
    return last.is_constant() && last.constant() <= kShortAxis &&
           typical(nest_.extents[nest_.rank() - 2]) > 2 * last.constant();
  }

  void offer_maps() {
    if (has_short_last_axis()) {
      Tiling tiling = spanning(Skeleton::Map, kMapWidth / kShortAxis / 2);
      tiling.rows_each = static_cast<int>(nest_.extents.back().constant());
      offer(tiling);
    }
    if (const int across = transposed_axis(nest_); across >= 0) {
      for (const int64_t width : {kTransposeWidth, kTransposeWidth / 2}) {
        Tiling tiling = spanning(Skeleton::Map, width);
        tiling.tile_axis = across;
        offer(tiling);
      }
    }
    // A scatter that threads can share only by columns gives each a strip of them.
    if (nest_.rank() > 1 && nest_.body.has_atomics() && parting_axis(nest_) == nest_.rank() - 1) {
      const int64_t strip = ceil_quotient(typical(nest_.extents.back()), chip_.cores);
      offer(spanning(Skeleton::Map, std::clamp(strip, kLeastStripWidth, kMapWidth)));
    }
    offer(spanning(Skeleton::Map, kMapWidth));
  }

  void offer_columns() {
    const Expr& columns = nest_.outer().back();
    const Expr others = product(nest_.outer().first(nest_.outer_rank - 1));
    // Sums are best left in registers, unless a narrow tile would cut up a long run of memory.
    const int64_t few = spanning(Skeleton::Column, 1).lanes * kFewPacks;
    const bool gathers = std::ranges::any_of(nest_.body, [](const Op& op) {
      return op.kind == OpKind::Load && op.index[0].mentions().loaded;
    });
    // Each access of each row is a stream of its own, and the prefetchers follow only so many.
    constexpr int64_t kMostStreams = 24;
    const int64_t rows = typical(product(nest_.inner()));
    const auto accesses = std::ranges::count_if(nest_.body, [&](const Op& op) {
      return op.accesses_memory() && (op.index[0].mentions().axes & nest_.inner_mask()) != 0 &&
             stride_of(op.index[0], nest_.outer_rank - 1) == Expr(1);
    });
    const bool short_rows = rows < 16 && rows * accesses <= kMostStreams;
    const int64_t whole = columns.is_constant() ? columns.constant() : kColumnWidth;
    const int64_t best = gathers ? few : short_rows || !reads_across_rows() ? 1 : kColumnWidth;
    for (const int64_t width : {best, kColumnWidth, few, int64_t{1}}) {
      Tiling tiling = spanning(Skeleton::Column, std::min(width, whole));
      tiling.persistent = longest_row() <= kBlockSteps;
      const int64_t span = int64_t{tiling.lanes} * tiling.unroll;
      tiling.slices =
          slices_for(others * ceil_div(columns, span), product(nest_.inner()) * min(columns, span));
      offer(tiling);
    }
  }

  // Where the rows of earlier outer axes share a load too large for the cache, such as the bias of
  // attention scores: how many along the last outer axis keep their part of it there. Else 0.
  int rows_in_band() const {
    const int last = nest_.outer_rank - 1;
    if (last < 1 || nest_.body.has_atomics()) return 0;
    int64_t row_bytes = 0;
    for (const Op& op : nest_.body) {
      if (op.kind != OpKind::Load || (op.index[0].mentions().axes & nest_.inner_mask()) == 0)
        continue;
      const auto shares = [&](int axis) {
        const std::optional<Expr> stride = stride_of(op.index[0], axis);
        return stride == 0 || stride == 1;
      };
      if (std::ranges::none_of(std::views::iota(0, last), shares)) continue;
      row_bytes +=
          std::abs(typical(stride_of(op.index[0], last).value_or(0))) * byte_size(op.stored);
    }
    if (row_bytes * typical(nest_.extents[last]) <= chip_.on_chip_bytes / 2) return 0;
    return static_cast<int>(power_of_two_at_most(chip_.on_chip_bytes / 4 / row_bytes));
  }

  void offer_rows() {
    const Expr rows = product(nest_.outer());
    const Expr length = product(nest_.inner());
    const int64_t longest = length.is_constant() ? longest_row() : room_for(longest_row());
    const bool fits = longest <= chip_.on_chip_bytes / (2 * byte_size(DType::F32));
    const auto rows_with = [&](bool persistent) {
      Tiling tiling = spanning(Skeleton::Row, persistent ? longest : 1);
      tiling.persistent = persistent;
      if (nest_.body.has(OpKind::ColumnSum)) {
        tiling.column_sums = true;
        tiling.slices = ceil_div(max(rows, 1), kRowsPerSlice * chip_.cores) * chip_.cores;
      } else {
        tiling.slices = slices_for(rows, length);
      }
      return tiling;
    };
    Tiling banded = rows_with(fits);
    banded.rows_each = rows_in_band();
    if (banded.rows_each > 0 && banded.slices == 1 && !banded.column_sums) {
      banded.tile_axis = nest_.outer_rank - 1;
      offer(banded);
    }
    offer(rows_with(fits));
    offer(rows_with(false));
  }

  const LoopNest& nest_;
  const Workload& workload_;
  const Chip& chip_;
  std::vector<Tiling> offered_;
};

// Whether a map's point needs other components along a short last axis, as in a cross product.
bool mixes_components(const LoopNest& nest) {
  if (nest.has_inner() || nest.rank() < 2 || !nest.extents.back().is_constant() ||
      nest.extents.back().constant() > kShortAxis ||
      nominal(product(nest.extents)) < kFewestJammedPoints) {
    return false;
  }
  return std::ranges::any_of(nest.body, [&](const Op& op) {
    return op.kind == OpKind::Load && !stride_of(op.index[0], nest.rank() - 1);
  });
}

// Whether the pieces of a cat, which have loops of their own, might each compute the same.
bool repeats_costly_work(const LoopNest& nest) {
  return !nest.has_inner() && nominal(product(nest.extents)) >= kFewestJammedPoints &&
         std::ranges::any_of(nest.body, is_expensive, &Op::kind);
}

std::vector<int> jam_factors(const LoopNest& nest) {
  if (mixes_components(nest)) {
    std::vector<int> factors(nest.rank(), 1);
    // Packs must not end up along another such axis, as that of a triangle's corners.
    for (int axis = nest.rank() - 1; axis >= std::max(nest.rank() - 2, 1); --axis) {
      if (!nest.extents[axis].is_constant() || nest.extents[axis].constant() > kShortAxis) break;
      factors[axis] = static_cast<int>(nest.extents[axis].constant());
    }
    return factors;
  }
  std::vector<int> factors =
      neighbour_factors(nest, pack_axis(nest, skeleton_of(nest)), kFewestJammedPoints);
  // Any other short last axis of a map is better stepped through, as its stores would be strided.
  if (!factors.empty() && !nest.has_inner() && factors.back() > 1) factors.clear();
  return factors;
}

}  // namespace

std::vector<Tiling> tilings(const LoopNest& nest, const Workload& workload, const Chip& chip) {
  if (const std::vector<int> runs =
          repeats_costly_work(nest) ? cat_factors(nest) : std::vector<int>{};
      !runs.empty()) {
    std::vector<Tiling> all = Chooser(unrolled(nest, runs), workload, chip).choose();
    for (Tiling& tiling : all) tiling.jam = runs;
    if (!all[0].packs_operands) return all;
  }
  const std::vector<int> factors = jam_factors(nest);
  if (factors.empty()) return Chooser(nest, workload, chip).choose();
  std::vector<Tiling> all = Chooser(with_neighbours_jammed(nest, factors), workload, chip).choose();
  for (Tiling& tiling : all) tiling.neighbours = factors;
  if (workload.search == Search::Wide)
    std::ranges::copy(Chooser(nest, workload, chip).choose(), std::back_inserter(all));
  return all;
}

}  // namespace ferrite::cpu
