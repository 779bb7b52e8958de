#include "targets/cuda/matmul/tilings.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "support/integer.h"
#include "targets/cuda/matmul/gemm_layout.h"
#include "targets/cuda/matmul/row_gather.h"

namespace ferrite::cuda {
namespace {

constexpr size_t kQuickGemms = 3;            // each takes up to a second to build
constexpr double kMostQuickSlowness = 1.12;  // of an estimate, beside the best
constexpr int kMostStages = 8, kFewestStages = 3;

struct TileForm {
  int rows, columns, consumer_rows;
  double slowness;  // of its main loop, beside the tensor cores' peak
};

constexpr std::array kTileForms{
    TileForm{128, 256, 64, 1.0},   TileForm{128, 192, 64, 1.025}, TileForm{128, 128, 128, 1.045},
    TileForm{256, 128, 128, 1.02}, TileForm{128, 128, 64, 1.1},   TileForm{64, 256, 64, 1.065},
    TileForm{64, 128, 64, 1.4},
};
constexpr double kSlownessWithoutCluster = 1.02;

// Estimates in a multiprocessor's cycles.
class GemmCost {
 public:
  GemmCost(const LoopNest& nest, const GemmNest& gemm, const Workload& workload)
      : products_(std::ssize(gemm.dots)) {
    for (const Expr& extent : nest.extents)
      sizes_.push_back(std::max<int64_t>(evaluate(extent, workload.symbols), 1));
    // Groups are taken to be alike, but for a last tile that is half full.
    if (gemm.groups)
      sizes_[gemm.groups->axis] = ceil_quotient(sizes_[gemm.groups->axis], sizes_[kBatchAxis]);
    steps_ = ceil_quotient(sizes_[kDepthAxis] * gemm.element_bytes, kLineBytes);
    if (gemm.addend) {
      const int64_t depth = evaluate(gemm.addend->operands.depth, workload.symbols);
      steps_ += ceil_quotient(depth * gemm.element_bytes, kLineBytes);
    }
    for (const Op& op : nest.body) {
      const bool is_tile = op.accesses_memory() && op.index[0].uses_axis(kRowAxis) &&
                           op.index[0].uses_axis(kColumnAxis);
      if (is_tile) cycles_per_result_ += kCyclesPerByte * byte_size(op.stored);
    }
    cycles_per_result_ += kCyclesPerInstruction * gemm.epilogue_instructions(nest.body);
    is_grouped_ = gemm.is_grouped_along(kRowAxis);
  }

  double of(const GemmShape& shape, double slowness) const {
    const int64_t width = shape.columns / products_;
    const double down = static_cast<double>(sizes_[kRowAxis]) / (shape.rows * shape.cluster);
    const double tiles =
        (is_grouped_ ? std::max(down + 0.5, 1.0) : std::ceil(down)) * shape.cluster *
        static_cast<double>(sizes_[kBatchAxis] * ceil_quotient(sizes_[kColumnAxis], width));
    const double waves = std::ceil(tiles / shape.blocks);
    const double main_loop =
        static_cast<double>(steps_ * shape.rows * shape.columns) / kSumsPerCycle * slowness;
    const double epilogue = static_cast<double>(shape.rows * width) * cycles_per_result_;
    if (!shape.takes_turns()) return waves * (main_loop + epilogue);
    // Half as many warps run the epilogue.
    return (waves - 1) * std::max(main_loop, (main_loop + 2 * epilogue) / 2) + main_loop +
           2 * epilogue;
  }

 private:
  static constexpr double kSumsPerCycle = 32;  // that advance by a step
  static constexpr double kCyclesPerByte = 1. / 48;
  static constexpr double kCyclesPerInstruction = 1. / 128;

  int64_t products_, steps_ = 1;
  std::vector<int64_t> sizes_;
  double cycles_per_result_ = 0;
  bool is_grouped_ = false;
};

// The shape with the most stages and the widest pieces that shared memory holds.
std::optional<GemmShape> filled_out(GemmShape shape, const LoopNest& nest, const GemmNest& gemm) {
  const int width = shape.columns / static_cast<int>(gemm.dots.size());
  if (!gemm.operands.b[0].is_k_major() && width * gemm.element_bytes % kLineBytes != 0) return {};
  if (gemm.gather && shape.rows > kMostGatheredRows) return {};
  // Consumers that take turns must know how many steps the other takes.
  const bool may_take_turns = !gemm.promotes && !gemm.is_grouped_along(kDepthAxis);
  if (sum_registers(gemm, shape) > kMostHeldRegisters || (shape.takes_turns() && !may_take_turns))
    return {};
  for (shape.stages = kMostStages; shape.stages >= kFewestStages; --shape.stages) {
    for (const int columns : {64, 32}) {
      shape.piece_columns = columns;
      const auto shared = SharedLayout::of(nest.body, gemm, shape);
      if (width % columns == 0 && shared &&
          (gemm.loads.empty() || shared->load_slots >= std::min(2, piece_count(gemm, shape)))) {
        return shape;
      }
    }
  }
  return std::nullopt;
}

}  // namespace

std::vector<Tiling> gemm_tilings(const LoopNest& nest, const Workload& workload,
                                 const Hardware& hardware) {
  const auto gemm = hardware.has_wgmma ? GemmNest::of(nest, workload.assumptions) : std::nullopt;
  if (!gemm) return {};
  const GemmCost cost(nest, *gemm, workload);
  const int cores = hardware.chip.cores;
  const auto tiling_of = [&](const GemmShape& shape) {
    Tiling tiling = shape.tiling();
    tiling.summed_rows = nest.body.has(OpKind::SumOverRows) ? kWarpRows : 0;
    return tiling;
  };
  std::vector<std::pair<double, GemmShape>> ranked;
  for (const auto& [rows, columns, consumer_rows, slowness] : kTileForms) {
    for (const int cluster : {2, 1}) {
      if (cluster > 1 && (!workload.allows_clusters || cores < cluster)) continue;
      const auto shape = filled_out(
          {rows, columns, consumer_rows, cluster, 0, 0, cores / cluster * cluster}, nest, *gemm);
      const double penalty = cluster > 1 ? 1 : kSlownessWithoutCluster;
      if (shape) ranked.emplace_back(cost.of(*shape, slowness * penalty), *shape);
    }
  }
  std::ranges::stable_sort(ranked, {}, &std::pair<double, GemmShape>::first);
  // A quick search learns more from another tile than from the same one with or without a cluster.
  std::set<std::array<int, 3>> tried;
  std::vector<Tiling> tilings;
  for (const auto& [cycles, shape] : ranked) {
    const bool is_new = tried.insert({shape.rows, shape.columns, shape.consumer_rows}).second;
    const bool is_promising =
        is_new && tried.size() <= kQuickGemms && cycles <= ranked[0].first * kMostQuickSlowness;
    if (workload.search == Search::Wide || is_promising) tilings.push_back(tiling_of(shape));
  }
  return tilings;
}

}  // namespace ferrite::cuda
