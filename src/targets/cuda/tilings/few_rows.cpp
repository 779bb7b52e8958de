#include <algorithm>
#include <numeric>

#include "codegen/activation_staging.h"
#include "codegen/pieces.h"
#include "codegen/split.h"
#include "ir/axes.h"
#include "ir/footprint.h"
#include "ir/unroll.h"
#include "support/integer.h"
#include "targets/cuda/emit/warp_layout.h"
#include "targets/cuda/tilings/problem.h"

namespace ferrite::cuda {
namespace {

constexpr int kPackBytes = 16;
constexpr int kPacksInFlight = 8;         // of weights, in a thread
constexpr int kMostRunElements = 32;      // so that a run's activations take 16 registers
constexpr int kMostDecodedWeights = 128;  // by a thread in one step, so that none is spilled
constexpr int kMostSums = 64;             // of a thread
constexpr int kMostWarpRows = 32, kSymbolicWarpRows = 16;
constexpr int kMostBlockWarps = 16, kBusyWarps = 16;
constexpr int64_t kFewestLongSteps = 2;  // of a warp, to repay the launch that merges slices

// Each block repeats a norm, so it must be small.
constexpr int64_t kMostStagedRows = 4, kMostStagedElements = 1 << 13;
constexpr int kSlotBytes = 4 << 10;  // of shared memory, for merging its sums

constexpr int kMostJammedRows = 4;
// Where cuBLAS, which shares activations through shared memory, is expected to catch up.
constexpr int64_t kMostPlainRows = 32, kMostWidenedRows = 64;
constexpr double kFewestStreamed = 32;  // elements along the weight's contiguous axis, and along K

bool suits_tensor_cores(const LoopNest& nest, const Contraction& contraction, int axis,
                        const Hardware& hardware) {
  const Body& body = nest.body;
  const std::vector<Placement> placements = place(nest);
  const DType type = body[contraction.dots[0]].stored;
  const size_t terms = terms_of(body, contraction.dots[0]).size();
  for (OpId id = 0; id < body.size(); ++id) {
    const Op& op = body[id];
    if (op.writes() && placements[id].level != Level::Row) return false;
    if (op.kind != OpKind::Reduce) continue;
    if (op.reducer() != Reducer::Dot || op.stored != type || placements[id].pass != 1 ||
        terms_of(body, id).size() != terms) {
      return false;
    }
  }
  const bool is_a_column = axis >= 0 && ((contraction.column_axes >> axis) & 1) != 0;
  return hardware.architecture >= kAmpere && is_half(type) && nest.has_inner() &&
         (axis >= nest.outer_rank || is_a_column) && contraction.dots.size() * 4 <= kMostSums;
}

class FewRowsTiler {
 public:
  // A block's columns should divide `grain`.
  FewRowsTiler(const Problem& problem, const Contraction& contraction, int axis, int64_t grain)
      : problem_(problem),
        nest_(problem.nest),
        axis_(axis),
        grain_(grain),
        dots_(static_cast<int>(contraction.dots.size())),
        terms_(static_cast<int>(terms_of(nest_.body, contraction.dots[0]).size())),
        bytes_(byte_size(nest_.body[contraction.streamed].stored)),
        streams_(streams_of(contraction)),
        rows_(points_of(nest_, contraction.row_axes)),
        columns_(points_of(nest_, contraction.column_axes)),
        batches_(points_of(nest_,
                           nest_.outer_mask() & ~contraction.row_axes & ~contraction.column_axes)),
        depth_(product(nest_.inner())) {}

  Tilings propose() const {
    const int slots = usual_slots();
    Tilings tilings;
    for (const int warps : {kBusyWarps, 2 * kBusyWarps}) {
      tilings.push_back(sliced(shaped(slots, kPacksInFlight, warps)));
      tilings.push_back(sliced(shaped(slots, kPacksInFlight / 2, warps)));
      tilings.push_back(sliced(shaped(slots == 2 ? 4 : slots / 2, kPacksInFlight, warps)));
    }
    tilings.insert(tilings.begin() + 1, shaped(slots, kPacksInFlight, kBusyWarps));
    tilings.push_back(sliced(shaped(slots, 2 * kPacksInFlight, kBusyWarps / 2)));
    tilings.push_back(sliced(shaped(2 * slots, kPacksInFlight, kBusyWarps)));
    return tilings;
  }

 private:
  bool is_along_k() const { return axis_ >= nest_.outer_rank; }

  // The loads that are as large as the weights' largest.
  int streams_of(const Contraction& contraction) const {
    const std::vector<bool> needed = needed_by(nest_.body, contraction.weights);
    const uint64_t axes = nest_.body[contraction.streamed].index[0].mentions().axes;
    int count = 0;
    for (OpId id = 0; id < nest_.body.size(); ++id) {
      const Op& op = nest_.body[id];
      const bool streams = needed[id] && op.kind == OpKind::Load &&
                           op.index[0].mentions().axes == axes &&
                           walk_of(op, axis_, problem_.placements) == Walk::Contiguous;
      count += streams ? 1 : 0;
    }
    return std::max(count, 1);
  }

  // Two tiles where a warp would load more activations than weights, if each core still has a warp.
  int usual_slots() const {
    const int64_t activation_bytes = std::min<int64_t>(problem_.value(rows_), kMostWarpRows) * 2;
    const int64_t columns = problem_.value(columns_ * batches_);
    const bool is_narrow = 2 * kQuads * streams_ * bytes_ < activation_bytes * terms_;
    return is_narrow && columns >= int64_t{4} * kQuads * problem_.chip.cores ? 4 : 2;
  }

  // A thread's share of one step.
  WarpLayout fragments(int slots, int packs) const {
    WarpLayout layout;
    const int most_groups = std::max(kMostSums / (dots_ * 2 * 2), 1);
    const int64_t rows = rows_.is_constant() ? rows_.constant() : kSymbolicWarpRows;
    const int64_t row_blocks =
        ceil_quotient(std::max<int64_t>(rows, 1), std::min(kMostWarpRows, most_groups * kQuads));
    const auto groups =
        static_cast<int>(ceil_quotient(std::max<int64_t>(rows, 1), row_blocks * kQuads));
    const auto most_slots =
        static_cast<int>(power_of_two_at_most(kMostSums / (dots_ * groups * 2)));
    const int lanes = problem_.lanes_dividing(nest_.extents[axis_], kPackBytes / bytes_);
    const auto longest_run = [&](int elements) {
      const auto most = static_cast<int>(power_of_two_at_most(std::max(elements / terms_, 1)));
      return problem_.lanes_dividing(nest_.extents.back(), most);
    };
    layout.lanes = is_along_k() ? 1 : std::min({lanes, kQuads, most_slots});
    slots = std::clamp(slots, layout.lanes, most_slots);
    layout.rows = groups * kQuads;
    layout.columns = slots * kQuads;
    layout.run = is_along_k() ? std::min(lanes, longest_run(kMostRunElements)) : longest_run(4);

    const int run_packs = streams_ * slots / layout.lanes * (is_along_k() ? 1 : layout.run);
    const int run_weights = dots_ * slots * layout.run * terms_;
    const int64_t whole = ceil_quotient(problem_.value(depth_), int64_t{kMembers} * layout.run);
    layout.runs = static_cast<int>(power_of_two_at_most(std::max<int64_t>(
        std::min<int64_t>({packs / run_packs, kMostDecodedWeights / run_weights, whole}), 1)));
    // A ragged step pays for a test at each element.
    for (WarpLayout less = layout; less.runs > 0 && less.runs * 4 >= layout.runs; less.runs /= 2) {
      if (!problem_.assumptions.divides(less.step(), depth_)) continue;
      layout = less;
      break;
    }
    while (layout.run * layout.runs * terms_ % 4 != 0) layout.runs *= 2;
    return layout;
  }

  Tiling shaped(int slots, int packs, int warps_per_core) const {
    WarpLayout layout = fragments(slots, packs);
    const int64_t tiles = problem_.value(blocks(layout));
    const int64_t steps = ceil_quotient(problem_.value(depth_), layout.step());
    const int64_t wanted =
        std::max<int64_t>(int64_t{problem_.chip.cores} * warps_per_core / tiles, 1);
    const int sums = dots_ * layout.rows * layout.columns / kWarp;
    const int most_warps = sums > kMostSums / 4 ? kMostBlockWarps / 2 : kMostBlockWarps;
    layout.depth_warps = static_cast<int>(std::min<int64_t>(
        {std::max<int64_t>(power_of_two_at_most(wanted), kSmallBlock / kWarp), most_warps, steps}));
    // Warps side by side share their activations through the first-level cache.
    while (layout.column_warps * layout.depth_warps < (layout.rows > kQuads ? 8 : 4) &&
           grain_ % (2 * layout.block_columns()) == 0 &&
           problem_.value(blocks(layout)) >= int64_t{4} * problem_.chip.cores) {
      layout.column_warps *= 2;
    }
    while (layout.shared_bytes(dots_, rows_) > kMostSharedBytes)
      (layout.column_warps > 1 ? layout.column_warps : layout.depth_warps) /= 2;
    Tiling tiling = layout.tiling(is_along_k() ? Skeleton::Row : Skeleton::Column);
    tiling.prefetch = 1;
    if (!is_along_k()) tiling.last_outer_axis = axis_;
    // Else the assembler decodes far ahead, in all the registers that it can have.
    if (sums <= kMostSums / 4)
      tiling.blocks_per_core = kBusyWarps / (layout.column_warps * layout.depth_warps);
    return tiling;
  }

  Expr blocks(const WarpLayout& layout) const {
    return batches_ * ceil_div(rows_, layout.rows) * ceil_div(columns_, layout.block_columns());
  }

  Tiling sliced(Tiling tiling) const {
    const WarpLayout layout = WarpLayout::of(tiling);
    const Expr slices = slices_to_fill(problem_.chip, 1, blocks(layout), depth_,
                                       kFewestLongSteps * layout.depth_warps * layout.step());
    if (problem_.value(slices) > 1) tiling.slices = slices;
    return tiling;
  }

  const Problem& problem_;
  const LoopNest& nest_;
  int axis_;  // along which the weights lie
  int64_t grain_;
  int dots_, terms_, bytes_, streams_;
  Expr rows_, columns_, batches_, depth_;
};

// A reduction like any other, but each weight is loaded once for several rows.
Tilings jammed_tilings(const Problem& problem, const Contraction& contraction,
                       const Hardware& hardware) {
  std::vector<int> jam(problem.nest.rank(), 1);
  int room = kMostJammedRows;
  for (int axis = problem.nest.outer_rank; axis-- > 0;) {
    if (((contraction.row_axes >> axis) & 1) == 0) continue;
    const Expr& extent = problem.nest.extents[axis];
    jam[axis] = extent.is_constant() ? std::clamp<int>(extent.constant(), 1, room) : room;
    room /= jam[axis];
  }
  const LoopNest nest = unrolled(problem.nest, jam);
  Tilings tilings = loop_tilings(Problem(nest, problem.workload, hardware));
  for (Tiling& tiling : tilings) tiling.jam = jam;
  std::erase_if(tilings, [](const Tiling& tiling) { return tiling.last_axis_last; });
  return tilings;
}

LoopNest without_statistics(const LoopNest& nest, const Contraction& contraction) {
  Workspaces workspaces(buffer_count(nest));
  return stage_activations(nest, contraction, workspaces).rest;
}

Tilings staged_tilings(const Problem& problem, const Contraction& contraction,
                       const Hardware& hardware) {
  const LoopNest rest = without_statistics(problem.nest, contraction);
  const Tilings plain = few_row_tilings(Problem(rest, problem.workload, hardware),
                                        Contraction::of(rest).value(), hardware);
  const Expr rows = points_of(rest, rest.outer_mask() & ~contraction.column_axes);
  const int64_t elements =
      problem.value(rows * product(rest.inner())) * std::ssize(contraction.activations);
  Tilings tilings = plain;
  for (Tiling& tiling : tilings) {
    if (!uses_tensor_cores(tiling) || tiling.slices != 1 ||
        !stages_activations(problem.nest, hardware))
      continue;
    const WarpLayout layout = WarpLayout::of(tiling);
    tiling.stages_on_chip = layout.row_threads(rows.constant()) > 0 &&
                            layout.shared_bytes(std::ssize(contraction.dots), rows) + 2 * elements <
                                kMostSharedBytes - kSlotBytes;
  }
  tilings.insert(tilings.begin() + 1, plain[0]);
  return tilings;
}

}  // namespace

Tilings few_row_tilings(const Problem& problem, const Contraction& contraction,
                        const Hardware& hardware) {
  if (!contraction.statistics.empty()) return staged_tilings(problem, contraction, hardware);
  const int axis = streamed_axis(problem.nest, contraction);
  if (!suits_tensor_cores(problem.nest, contraction, axis, hardware))
    return jammed_tilings(problem, contraction, hardware);
  // A block has the weights of one piece, which are like any other's.
  const std::vector<Piece> pieces = pieces_of_columns(problem.nest, contraction, 2 * kQuads);
  int64_t grain = 0;
  for (const Piece& piece : pieces) grain = std::gcd(grain, piece.begin);
  const Problem own(pieces[0].nest, problem.workload, hardware);
  const std::optional<Contraction> first = Contraction::of(own.nest);
  Tilings tilings = first ? FewRowsTiler(own, *first, axis, grain).propose()
                          : FewRowsTiler(problem, contraction, axis, 0).propose();
  if (contraction.row_axes == 0)
    tilings.insert(tilings.begin() + 2, jammed_tilings(problem, contraction, hardware).at(0));
  return tilings;
}

bool shares_launches(const LoopNest& nest, const Hardware& hardware) {
  const std::optional<Contraction> contraction = Contraction::of(nest);
  return contraction &&
         suits_tensor_cores(nest, *contraction, streamed_axis(nest, *contraction), hardware);
}

bool stages_activations(const LoopNest& nest, const Hardware& hardware) {
  const Contraction contraction = Contraction::of(nest).value();
  const Expr rows = points_of(nest, nest.outer_mask() & ~contraction.column_axes);
  const Expr elements = rows * product(nest.inner()) * std::ssize(contraction.activations);
  return elements.is_constant() && rows.constant() <= kMostStagedRows &&
         elements.constant() <= kMostStagedElements &&
         shares_launches(without_statistics(nest, contraction), hardware);
}

int64_t most_generated_rows(const LoopNest& one_row, const Hardware& hardware) {
  const std::optional<Contraction> contraction = Contraction::of(one_row);
  const int axis = contraction ? streamed_axis(one_row, *contraction) : -1;
  if (!contraction || axis < 0) return 0;
  const Body& body = one_row.body;
  const auto weights = std::ssize(contraction->weights);
  if (nominal(product(one_row.inner()) * weights) < kFewestStreamed ||
      (axis < one_row.outer_rank && nominal(one_row.extents[axis] * weights) < kFewestStreamed)) {
    return 0;
  }
  // An image's pixels, of a few channels each, are too short for warps to share out.
  constexpr double kShortColumn = 256, kManyColumns = 1 << 16;
  if (nominal(product(one_row.inner()) * weights) < kShortColumn &&
      nominal(points_of(one_row, contraction->column_axes)) > kManyColumns) {
    return 0;
  }
  const bool is_widened = byte_size(body[contraction->streamed].stored) <
                          byte_size(body[contraction->dots[0]].stored) * weights;
  if (suits_tensor_cores(one_row, *contraction, axis, hardware))
    return is_widened ? kMostWidenedRows : kMostPlainRows;
  return is_widened ? 4 * kMostJammedRows : kMostJammedRows;
}

}  // namespace ferrite::cuda
